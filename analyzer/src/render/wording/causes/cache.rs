//! PyTorch's cache held memory that a request could not use.

use super::{Chain, Phrases};
use crate::findings::fragmentation::{Fragmentation, Source};
use crate::findings::pending_frees::PendingFrees;
use crate::findings::private_pools::PrivatePools;
use crate::findings::stream_pools::StreamPools;
use crate::findings::{Consequence, Finding};
use crate::units::{bytes, counted, percent};

pub(super) fn fragmentation(cause: &Fragmentation, finding: &Finding, phrases: Phrases) -> Chain {
    let Phrases { amount, line, related, since, consequence, .. } = phrases;
    let Fragmentation::Seen { source, idle, widest_hole, largest_usable, withheld } = *cause else {
        return Chain {
            title: format!("{amount} was idle, but PyTorch could neither use it nor give it back"),
            root: "The capture never saw those segments being made, so it does not show what pins them. They may also belong to other streams or to private pools.".into(),
            effect: consequence,
        };
    };
    let (idle, widest) = (bytes(idle), bytes(widest_hole));
    let blocked = match withheld {
        true => "but the allocator's settings kept it from being used",
        false => "too small for the request",
    };
    Chain {
        title: match (source, finding.consequence) {
            (Source::Rounding(lost), _) => {
                format!("{} was lost to rounding of tensor sizes", bytes(lost))
            }
            (_, Consequence::Retried { .. }) => {
                format!("Cached blocks were too small for new requests, with {idle} idle")
            }
            _ if widest == idle => format!("{idle} was idle, but a live tensor pins it"),
            _ => {
                format!("{idle} was idle, but live tensors cut it into pieces of {widest} at most")
            }
        },
        root: match source {
            Source::Rounding(_) => {
                format!("Tensors from {line} take larger blocks than they ask for.")
            }
            Source::Pins => format!(
                "Tensors from {line} have been pinning large segments{since}. Those were created for {related}, and can only go back to the driver whole."
            ),
            Source::Shapes => {
                format!("Segments made for earlier requests from {line} do not fit later ones.")
            }
        },
        effect: format!(
            "{consequence} The largest usable free block was {}, {blocked}.",
            bytes(largest_usable)
        ),
    }
}

pub(super) fn stream_pools(cause: &StreamPools, phrases: Phrases) -> Chain {
    let Phrases { amount, line, since, consequence, .. } = phrases;
    let streams = counted(cause.other_streams, "other stream");
    let kept = match cause.pinned {
        true => format!("Tensors from {line} keep it from going back to the driver."),
        false => format!("Most of it was reserved by {line}."),
    };
    Chain {
        title: format!("{amount} was idle, but cached for {streams}"),
        root: format!(
            "A cached block serves only the stream that it was made on, and {streams} built up a cache{since}. {kept}"
        ),
        effect: format!("{consequence} The asking stream had {} idle.", bytes(cause.own_idle)),
    }
}

pub(super) fn pending_frees(cause: &PendingFrees, finding: &Finding, phrases: Phrases) -> Chain {
    let Phrases { amount, line, since, consequence, .. } = phrases;
    Chain {
        title: format!("{amount} was freed, but still waiting for another stream"),
        root: format!(
            "Tensors from {line} were used on a second stream (record_stream), so their blocks cannot be reused until it catches up. The host ran ahead of it{since}."
        ),
        effect: format!(
            "{} held {} of reserved memory. {consequence}",
            counted(cause.blocks, "freed block"),
            percent(finding.bytes, cause.reserved),
        ),
    }
}

pub(super) fn private_pools(cause: &PrivatePools, phrases: Phrases) -> Chain {
    let Phrases { amount, line, since, consequence, .. } = phrases;
    Chain {
        title: format!(
            "{amount} was idle, but locked {} {}",
            if cause.asked_within { "by" } else { "in" },
            counted(cause.pools, "private pool")
        ),
        root: format!(
            "A CUDA graph or MemPool keeps its peak for as long as it lives. The pools have grown{since}, most of all at {line}."
        ),
        effect: match cause.asked_within {
            true => format!(
                "{consequence} For a request inside a pool, PyTorch releases no idle segment to make room."
            ),
            false => {
                format!("{consequence} Neither other code nor empty_cache() can take that memory.")
            }
        },
    }
}
