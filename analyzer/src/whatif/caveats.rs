//! Says how far a recording's replays can be trusted.

use super::steps::Seen;
use super::subject::Subject;
use super::verdict::Judge;
use super::{Fidelity, Options};
use crate::allocator::version::Version;
use crate::units::{bytes, count, counted};
use ingcap::Missing;

pub(super) fn list(
    subject: &Subject,
    seen: &Seen,
    fidelity: Fidelity,
    judge: &Judge,
    options: &Options,
) -> Vec<String> {
    let Subject { allocator, timeline, .. } = subject;
    let mut caveats = Vec::new();
    let mut add = |applies: bool, text: &str| {
        if applies {
            caveats.push(text.to_owned());
        }
    };
    add(
        judge.matches_poorly(),
        &format!(
            "Under the recorded settings the replay put only {} of {} allocations at their recorded addresses, so its predictions are rough and none is called a fit.",
            count(fidelity.matched),
            count(fidelity.allocations)
        ),
    );
    add(
        subject.fatal.is_some() && !judge.reproduces_the_end(),
        "The replay gets past the OOM even under the recorded settings, so it cannot show that another setting is what helps.",
    );
    add(
        subject.began_late() || subject.partial,
        "The recording begins mid-run. For other settings, the tensors alive then are laid out afresh, without the fragmentation that came before, so the figures are optimistic. Record from the job's start to remove this doubt.",
    );
    add(
        subject.lost_events(),
        "Events were lost, so the replay may lack some tensors and keep others for too long.",
    );
    add(
        !subject.knows_capacity && options.capacity.is_none(),
        &format!(
            "The recording does not show how much memory was available, only that the job got {}. Pass --capacity to test against a card's size.",
            bytes(subject.proven())
        ),
    );
    add(
        allocator.total.is_none() && options.capacity.is_some(),
        "The recording does not show what lay outside PyTorch's allocator, so all of --capacity goes to it. CUDA's context alone takes 0.5 GiB or more of a card.",
    );
    add(
        subject.hidden_cap.is_some(),
        "The job ran out of memory while the GPU had room, which points to a memory fraction. Its value was not recorded, so the replay takes the highest that would have refused.",
    );
    let caught = allocator.ooms.count
        - u64::from(allocator.ooms.kept.last().is_some_and(|oom| !oom.survived));
    add(
        caught > 0,
        &format!(
            "The job caught {} and went on. A replay may fail on those too; where it does not, the real job would take another path than the one recorded.",
            counted(caught, "OOM")
        ),
    );
    add(
        seen.defers,
        "Frees that waited for another stream complete when they did in the recording. Another run's timing may differ.",
    );
    add(
        timeline.lacks(allocator, Missing::Pools),
        "The recording does not name the private pool of every request, so some may be replayed in the wrong one.",
    );
    add(
        subject.sets_own_settings()
            || subject.process.settings.windows(2).any(|pair| pair[0].1 != pair[1].1),
        "The job changes allocator settings as it runs, which overrides the environment. Other settings are replayed as if it did not.",
    );
    if let Some(torch) =
        subject.torch.filter(|torch| !(Version::OLDEST..=Version::NEWEST).contains(torch))
    {
        add(
            true,
            &format!(
                "The job ran PyTorch {torch}, and the simulator is checked against {} to {}.",
                Version::OLDEST,
                Version::NEWEST
            ),
        );
    }
    caveats
}
