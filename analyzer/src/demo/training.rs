//! The training loop that the synthetic stories share.

use super::job::{Job, Tensor};
use crate::units::{MIB, SECOND};
use ingcap::{CpuWait, Event, Note, Op, Pressure, Rival, StackId};

pub(crate) type Story = Job<Vec<u8>>;

pub(crate) const MAIN: &str = "train.py:140:<module>";
pub(crate) const STEP_NS: u64 = 300_000_000;
const LAYERS: usize = 6;

impl Story {
    /// A line in the training loop.
    pub(crate) fn line(&mut self, frame: &str) -> StackId {
        self.stack(&[frame, MAIN])
    }

    /// Allocates weights in pieces of 512 MiB.
    pub(crate) fn load_model(&mut self, bytes: u64) {
        let stack =
            self.stack(&["torch/nn/modules/module.py:964:_apply", "train.py:31:build_model", MAIN]);
        for _ in 0..bytes / (512 * MIB) {
            self.alloc(stack, 512 * MIB);
        }
        self.wait(2 * SECOND);
    }

    /// A forward and a backward pass, with activations of `layer_bytes` in each layer. `None` on an OOM.
    pub(crate) fn step(&mut self, layer_bytes: u64) -> Option<()> {
        let call = "torch/nn/modules/module.py:1790:_call_impl";
        let layer = self.stack(&[
            "torch/nn/modules/linear.py:134:forward",
            call,
            "model.py:58:forward",
            call,
            "train.py:92:train_step",
            MAIN,
        ]);
        let backward =
            self.stack(&["torch/_tensor.py:631:backward", "train.py:94:train_step", MAIN]);
        let input = self.line("train.py:90:train_step");
        let batch = self.alloc(input, 256 << 10)?;
        let activations: Vec<Tensor> =
            (0..LAYERS).map(|_| self.alloc(layer, layer_bytes)).collect::<Option<_>>()?;
        for activation in activations.into_iter().rev() {
            let gradient = self.alloc(backward, layer_bytes)?;
            self.free([activation, gradient]);
        }
        self.free([batch]);
        self.wait(STEP_NS / 3);
        let stack = self.line("train.py:97:train_step");
        self.call(
            "libtorch_cuda.so",
            Event {
                op: Op::CudaStreamSynchronize,
                stack,
                duration_ns: STEP_NS / 3 * 2,
                ..Event::default()
            },
        );
        Some(())
    }

    /// Reports `period_ns` in which four DataLoader workers kept the job from a CPU for `waited_ns`.
    pub(crate) fn compete_for_cpu(&mut self, period_ns: u64, waited_ns: u64) {
        let pid = self.pid();
        let worker = |number| Rival {
            pid: pid + 100 + number,
            parent: pid,
            name: "pt_data_worker".into(),
            ran_ns: waited_ns / 4,
        };
        let (waits, rivals) = (waited_ns / 3_000_000, (0..4).map(worker).collect());
        self.note(Note::CpuWait(CpuWait {
            pid,
            tid: pid,
            period_ns,
            waited_ns,
            in_calls_ns: waited_ns,
            waits,
            rivals,
        }));
        self.note(Note::Pressure(Pressure {
            period_ns,
            cpu_some_ns: period_ns / 5 * 3,
            ..Pressure::default()
        }));
    }
}
