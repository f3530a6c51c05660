//! Changes to how a job uses its allocator. Each is a function from requests to requests.

use super::baseline::Baseline;
use super::requests::{Alloc, Contents, Request, Tensor};
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Change {
    NoFraction,
    NoEmptyCache,
    /// Every request is made on one stream, so no free is deferred either.
    OneStream,
    /// All private pools are one.
    SharedPool,
    /// Every free completes at once.
    #[serde(rename = "no_deferred_frees")]
    NoDeferral,
    /// `empty_cache()` just before the call from outside the allocator that was refused.
    EmptyCacheFirst,
}

impl Change {
    pub const ALL: [Change; 6] = [
        Self::NoFraction,
        Self::NoEmptyCache,
        Self::OneStream,
        Self::SharedPool,
        Self::NoDeferral,
        Self::EmptyCacheFirst,
    ];

    /// Each request is changed by itself, so any part of a recording can be changed alone.
    pub(super) fn apply(self, requests: &[Request]) -> Vec<Request> {
        let mut changed = Vec::with_capacity(requests.len());
        for &request in requests {
            match (self, request) {
                (Self::NoFraction, Request::Cap(_) | Request::HiddenCap(_))
                | (Self::NoEmptyCache, Request::EmptyCache)
                | (Self::SharedPool, Request::ReleasePool(_)) => {}
                (Self::NoDeferral | Self::OneStream, Request::Defer(key)) => {
                    changed.push(Request::Free(key))
                }
                (Self::EmptyCacheFirst, Request::RefusedOutside { .. }) => {
                    changed.extend([Request::EmptyCache, request])
                }
                (_, Request::Alloc(alloc)) => changed
                    .push(Request::Alloc(Alloc { tensor: self.moved(alloc.tensor), ..alloc })),
                (_, Request::Inherit(tensor)) => changed.push(Request::Inherit(self.moved(tensor))),
                _ => changed.push(request),
            }
        }
        changed
    }

    fn moved(self, tensor: Tensor) -> Tensor {
        match self {
            Self::OneStream => Tensor { stream: 0, ..tensor },
            Self::SharedPool => Tensor { pool: tensor.pool.min(1), ..tensor },
            _ => tensor,
        }
    }

    /// Whether the recording has what this changes. Until its `contents` are known, it may.
    pub(super) fn applies(self, baseline: &Baseline, contents: Option<&Contents>) -> bool {
        match self {
            Self::NoEmptyCache => contents.is_none_or(|has| has.empties_cache),
            Self::OneStream => contents.is_none_or(|has| has.streams_differ),
            Self::SharedPool => contents.is_none_or(|has| has.pools_differ),
            Self::NoDeferral => contents.is_none_or(|has| has.defers),
            Self::NoFraction => baseline.has_fraction(),
            Self::EmptyCacheFirst => baseline.fatal.is_some_and(|fatal| fatal.request().is_call()),
        }
    }
}
