//! Finds places inside x86-64 functions. A probe in the middle of an instruction would corrupt the
//! job, so these decode from the function's start and never search for bytes.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

fn instructions(code: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter()
}

/// The addresses of a function's calls to `target`. None if the function cannot be decoded, or
/// jumps to `target`, where a probe would find the arguments elsewhere.
pub fn calls_to(code: &[u8], address: u64, target: u64) -> Option<Vec<u64>> {
    let mut calls = Vec::new();
    for instruction in instructions(code, address) {
        if instruction.is_invalid() {
            return None;
        }
        if instruction.op0_kind() == OpKind::NearBranch64 && instruction.near_branch64() == target {
            calls.push((instruction.mnemonic() == Mnemonic::Call).then_some(instruction.ip())?);
        }
    }
    Some(calls)
}

#[derive(Debug, PartialEq, Eq)]
pub struct Spill {
    /// The instruction after the store.
    pub next: u64,
    pub from_frame_pointer: bool,
    pub displacement: i16,
}

/// Where a function stores its first floating-point argument on the stack, if it does so before
/// anything could have changed that argument or the second integer one.
pub fn first_float_spill(code: &[u8], address: u64) -> Option<Spill> {
    use Mnemonic::{Endbr64, Lea, Mov, Movsd, Movsx, Push, Sub, Vmovsd};
    for instruction in instructions(code, address) {
        let mnemonic = instruction.mnemonic();
        let base = instruction.memory_base();
        if matches!(mnemonic, Movsd | Vmovsd)
            && instruction.op0_kind() == OpKind::Memory
            && instruction.op1_register() == Register::XMM0
            && instruction.memory_index() == Register::None
            && matches!(base, Register::RSP | Register::RBP)
        {
            return Some(Spill {
                next: instruction.next_ip(),
                from_frame_pointer: base == Register::RBP,
                displacement: (instruction.memory_displacement64() as i64).try_into().ok()?,
            });
        }
        let second_argument = [Register::RSI, Register::ESI, Register::SI, Register::SIL];
        if !matches!(mnemonic, Endbr64 | Push | Sub | Mov | Movsx | Lea)
            || second_argument.contains(&instruction.op0_register())
        {
            break;
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_only_look_like_a_call_are_not_one() {
        // mov rax, 0x0f9e8 (whose immediate reads as a call to 0x1100); call 0x1100; ret
        let code = [0x48, 0xb8, 0xe8, 0xf9, 0, 0, 0, 0, 0, 0, 0xe8, 0xf1, 0, 0, 0, 0xc3];
        assert_eq!(calls_to(&code, 0x1000, 0x1100), Some(vec![0x100a]));
        assert_eq!(calls_to(&[0xe9, 0xfb, 0, 0, 0], 0x1000, 0x1100), None, "a tail call");
    }

    #[test]
    fn a_spill_counts_only_before_the_argument_changes() {
        let (push, spill, clear) =
            ([0x55], [0xf2, 0x0f, 0x11, 0x45, 0xc8], [0x66, 0x0f, 0xef, 0xc0]);
        let expected = Spill { next: 6, from_frame_pointer: true, displacement: -0x38 };
        assert_eq!(first_float_spill(&[&push[..], &spill].concat(), 0), Some(expected));
        assert_eq!(first_float_spill(&[&clear[..], &spill].concat(), 0), None);
    }
}
