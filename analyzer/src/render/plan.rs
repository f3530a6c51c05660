//! The report of `plan`, for people.

use super::document::{Document, Tone};
use super::table::Table;
use crate::forecast::plan::Refusal;
use crate::program::Category;
use crate::report::plan::{Plan, Refused};
use crate::units::{bytes, count, percent};
use clap::ValueEnum;
use std::fmt::{self, Display, Formatter};

pub(crate) fn plan(plan: &Plan) -> Document {
    let mut doc = Document::default();
    let bet = plan.largest.or(plan.range_percent.and_then(|range| range[0]));
    doc.heading(if bet.is_some() { Tone::Good } else { Tone::Bad }, headline(plan));
    doc.text(method(plan));
    if let Some(card) = &plan.card {
        doc.field("Card", card.to_string());
    }
    let changes: Vec<String> = plan.changes.iter().filter_map(name).collect();
    if !changes.is_empty() {
        doc.field("Assuming", changes.join(", "));
    }
    if !plan.conf.is_empty() {
        doc.field("Settings", &plan.conf);
    }
    if let Some([from, to]) = plan.avoid {
        let sizes =
            if from == to { count(from) } else { format!("{} to {}", count(from), count(to)) };
        doc.field("Avoid", format!("At {sizes}, the allocator may strand too much memory to fit."));
    }
    if let Some(more) = plan.largest_with_expandable_segments {
        doc.field(
            "More",
            format!(
                "With PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, {} would fit.",
                count(more)
            ),
        );
    }

    let size = plan.at.map_or("that size".into(), |at| format!("size {}", count(at)));
    doc.heading(Tone::Plain, format!("At {size}"));
    doc.text(plan.prospect.result());
    let mut table = Table::new(&["", ">", ">"]);
    for (category, held) in plan.categories.iter() {
        table.row([category.label(), bytes(held), percent(held, plan.categories.total())]);
    }
    doc.table(table);

    if !plan.curve.is_empty() {
        doc.heading(Tone::Plain, "The peak at other sizes");
        let mut table = Table::new(&[">Size", ">Peak", ">Of that, comes with the step"]);
        for point in plan.curve.iter().skip(1).step_by(2) {
            let own = point.categories.sum(Category::comes_with_step);
            table.row([count(point.size), bytes(point.peak_allocated_bytes), bytes(own)]);
        }
        doc.table(table);
    }
    if plan.synthetic {
        doc.text("These captures are synthetic: a generator wrote them, and no job ran.");
    }
    doc
}

fn name(change: &impl ValueEnum) -> Option<String> {
    Some(change.to_possible_value()?.get_name().to_owned())
}

pub(crate) fn headline(plan: &Plan) -> String {
    let room = bytes(plan.capacity_bytes);
    let times = |percent: u64| format!("{:.2} times the recorded batch", percent as f64 / 100.0);
    let (range, size): (_, &dyn Fn(u64) -> String) = match (plan.range, plan.range_percent) {
        (_, Some(range)) => (range, &times),
        (range, _) => (range.unwrap_or([plan.largest; 2]), &count),
    };
    match range {
        [Some(bet), Some(hope)] if hope > bet => {
            format!(
                "The largest size that fits in {room} is at least {}, and may be {}.",
                size(bet),
                size(hope)
            )
        }
        [Some(bet), _] => format!("The largest size that fits in {room} is {}.", size(bet)),
        [None, Some(hope)] => format!(
            "No size can be promised to fit in {room}. The largest that may is {}.",
            size(hope)
        ),
        [None, None] => format!("No size fits in {room}."),
    }
}

fn method(plan: &Plan) -> String {
    let sizes: Vec<String> = plan.sizes.iter().map(|&size| count(size)).collect();
    let source = match (plan.range.or(plan.range_percent), plan.quadratic, sizes.len()) {
        (Some(_), ..) => "This takes each step's tensors to grow in proportion, as they do with a batch. Whole steps at two sizes give an exact answer, and a sequence length needs three.".into(),
        (None, true, _) => format!("This is projected from runs at {}. Part of the memory grows with the square of the size.", sizes.join(" and ")),
        (None, false, _) => format!("This is projected from runs at {}, and replayed through PyTorch's allocator.", sizes.join(" and ")),
    };
    let varying = " Steps vary, so room is left for one a quarter larger than any recorded.";
    source + if plan.steps_vary { varying } else { "" }
}

impl Display for Refused {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let names = &self.names;
        match self.why {
            Refusal::NoSteps(sample) => write!(
                f,
                "no steps were found in {}; record at least one, with stacks",
                names[sample]
            ),
            Refusal::TooManyTensors(sample) => {
                write!(f, "{} has too many tensors at once to plan from", names[sample])
            }
            Refusal::SameSize(size) => {
                write!(f, "two inputs have the size {size}; give captures at different sizes")
            }
            Refusal::Weights { samples: [a, b], bytes: [first, second] } => write!(
                f,
                "these are different programs: {} has {} of parameters, and {} has {}",
                names[a],
                bytes(first),
                names[b],
                bytes(second)
            ),
            Refusal::Lines { samples: [a, b], .. } => {
                let line = self
                    .line
                    .as_ref()
                    .map_or(String::new(), |line| format!(", such as {}", line.both_lines()));
                write!(
                    f,
                    "these are different programs: {} runs lines that {} does not{line}",
                    names[a], names[b]
                )
            }
            Refusal::NoGrowth { samples: [a, b] } => write!(
                f,
                "the tensors of {} are no larger than those of {}; check that --sizes is in the order of the inputs",
                names[a], names[b]
            ),
            Refusal::NothingToChange(change) => {
                write!(
                    f,
                    "--change {} finds nothing to change in this job",
                    name(&change).unwrap_or_default()
                )
            }
        }
    }
}
