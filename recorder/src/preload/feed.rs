//! Hands the ring's records to the drain, and notices which processes have gone.

use super::ring::{Next, Reader};
use super::{facts, shared};
use crate::discover::procfs;
use crate::drain::{Mailbox, Message, read};
use crate::engine::Feed;
use crate::status;
use ingcap::{Coverage, Exit, Missing, Note};
use ingero_probes as abi;
use rustc_hash::FxHashMap;
use std::io::{PipeWriter, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::time::{Duration, Instant};

/// A GPU's memory is free again as soon as its user has gone, so those are looked for often.
const GPU_USERS_INTERVAL: Duration = Duration::from_millis(20);
const OTHERS_INTERVAL: Duration = Duration::from_secs(1);

pub struct JobEnd {
    pub pid: u32,
    pub status: ExitStatus,
    pub noted: mpsc::Sender<()>,
}

#[derive(Default)]
struct Member {
    identity: u64,
    uses_gpu: bool,
    /// What it passed to `exit`. Any other end is known only to its parent.
    code: Option<i32>,
    said: Vec<String>,
}

pub struct RingFeed {
    reader: Reader,
    mailbox: Mailbox,
    /// Wakes the session when something runs short of GPU memory.
    alarm: PipeWriter,
    job_ends: mpsc::Receiver<JobEnd>,
    members: FxHashMap<u32, Member>,
    /// The recorder's own child, once it has been heard from.
    job: Option<u32>,
    /// Those found to have gone, whose last records may still be in the ring.
    gone: Vec<(u32, u64)>,
    job_end: Option<JobEnd>,
    looked_for_gpu_users: Instant,
    looked_for_others: Instant,
    said: Vec<&'static str>,
}

/// The least size of a record that the library sends.
fn least_bytes(header: &abi::Header) -> Option<usize> {
    Some(match u32::from(header.kind) {
        abi::RECORD_ALLOCATOR => size_of::<abi::AllocatorRecord>(),
        abi::RECORD_CALL => size_of::<abi::CallRecord>(),
        abi::RECORD_STACK => size_of::<abi::StackRecord>(),
        abi::RECORD_CODE => size_of::<abi::CodeRecord>(),
        abi::RECORD_BYTES => size_of::<abi::BytesRecord>(),
        abi::RECORD_MAPPING => size_of::<abi::MappingRecord>(),
        abi::RECORD_START | shared::RECORD_EXITING => size_of::<abi::ProcessRecord>(),
        shared::RECORD_FACTS => size_of::<shared::FactsRecord>(),
        _ => return None,
    })
}

fn tells_of_shortage(header: &abi::Header, record: &[u8]) -> bool {
    match (u32::from(header.kind), u32::from(header.probe)) {
        (abi::RECORD_CALL, _) => {
            read::<abi::CallRecord>(record).result == abi::OUT_OF_MEMORY as i32
        }
        (abi::RECORD_ALLOCATOR, abi::PROBE_TRACE) => {
            read::<abi::AllocatorRecord>(record).action == abi::ACTION_OOM
        }
        (kind, probe) => kind == abi::RECORD_ALLOCATOR && probe == abi::PROBE_USAGE_OOM,
    }
}

impl RingFeed {
    pub fn new(
        reader: Reader,
        mailbox: Mailbox,
        alarm: PipeWriter,
        job_ends: mpsc::Receiver<JobEnd>,
    ) -> Self {
        Self {
            reader,
            mailbox,
            alarm,
            job_ends,
            members: FxHashMap::default(),
            job: None,
            gone: Vec::new(),
            job_end: None,
            looked_for_gpu_users: Instant::now(),
            looked_for_others: Instant::now(),
            said: Vec::new(),
        }
    }

    fn member(&mut self, record: &abi::ProcessRecord) -> &mut Member {
        if record.parent == std::process::id() {
            self.job.get_or_insert(record.header.pid);
        }
        let member = self.members.entry(record.header.pid).or_default();
        if member.identity < record.identity {
            *member = Member { identity: record.identity, ..Member::default() };
        }
        member
    }

    fn say_once(&mut self, detail: &'static str) {
        if !self.said.contains(&detail) {
            self.said.push(detail);
            status::say(detail);
            let gap = Coverage { pid: 0, missing: Missing::Calls, detail: detail.into() };
            self.mailbox.send(Message::Note(Note::Coverage(gap)));
        }
    }

    fn give_up(&mut self) {
        self.reader.segment.control().closed.store(1, Ordering::Release);
        self.say_once("The job wrote over the recorder's buffer, so nothing later was recorded.");
    }

    /// Gives whether there is news, which has to wait until the ring is next empty.
    fn look_for_exits(&mut self) -> bool {
        self.job_end = self.job_ends.try_recv().ok();
        let is_due = |last: &mut Instant, interval| {
            (last.elapsed() >= interval).then(|| *last = Instant::now()).is_some()
        };
        let for_all =
            self.job_end.is_some() || is_due(&mut self.looked_for_others, OTHERS_INTERVAL);
        if for_all || is_due(&mut self.looked_for_gpu_users, GPU_USERS_INTERVAL) {
            let sought = self.members.iter().filter(|(_, member)| for_all || member.uses_gpu);
            // The job's own end comes from the session, with its status.
            let gone =
                sought.filter(|(pid, _)| Some(**pid) != self.job && procfs::has_ended(**pid));
            self.gone = gone.map(|(pid, member)| (*pid, member.identity)).collect();
        }
        !self.gone.is_empty() || self.job_end.is_some()
    }

    fn report_exits(&mut self) {
        for (pid, identity) in std::mem::take(&mut self.gone) {
            if self.members.get(&pid).is_some_and(|member| member.identity == identity) {
                let code = self.members.remove(&pid).and_then(|member| member.code);
                self.mailbox.send(Message::Exit(Exit { pid, code, ..Exit::default() }));
            }
        }
        if self.reader.segment.control().strangers.load(Ordering::Acquire) > 0 {
            self.say_once(
                "Some processes ran in a PID namespace of their own, and were not recorded. Put \
                 ingero-record inside the container.",
            );
        }
        let Some(JobEnd { pid, status, noted }) = self.job_end.take() else { return };
        if self.job.is_none() {
            self.say_once(
                "The command itself did not load the preload library, as happens with a static or \
                 set-user-ID program, so any GPU memory of its own was not recorded.",
            );
        }
        let exit = Exit { pid, code: status.code(), signal: status.signal(), host_oom_kill: false };
        self.mailbox.send(Message::Exit(exit));
        let _ = noted.send(());
    }

    fn describe(&mut self, record: &[u8]) -> Vec<Message> {
        let start: shared::FactsRecord = read(record);
        let facts::Facts { details, gaps } = facts::read(&start, &record[size_of_val(&start)..]);
        let (pid, member) = (details.process.pid, self.member(&start.process));
        member.uses_gpu = true;
        let mut messages = vec![Message::Details(Box::new(details))];
        for (missing, detail) in gaps {
            if !member.said.contains(&detail) {
                member.said.push(detail.clone());
                status::say_gap(pid, missing, &detail);
                messages.push(Message::Note(Note::Coverage(Coverage { pid, missing, detail })));
            }
        }
        messages
    }
}

impl Feed for RingFeed {
    fn next(&mut self, record: &mut Vec<u8>) -> bool {
        let mut has_looked = false;
        loop {
            match self.reader.next(record) {
                Next::Record => {
                    if least_bytes(&read(record)).is_some_and(|least| record.len() >= least) {
                        return true;
                    }
                    self.give_up();
                }
                Next::Claimed { tid } if procfs::has_ended(tid) => self.reader.abandon_claim(),
                Next::Claimed { .. } => return false,
                found @ (Next::Empty | Next::Damaged) => {
                    if found == Next::Damaged {
                        self.give_up();
                    }
                    self.report_exits();
                    if std::mem::replace(&mut has_looked, true) || !self.look_for_exits() {
                        return false;
                    }
                }
            }
        }
    }

    fn messages_in(&mut self, header: &abi::Header, record: &[u8]) -> Vec<Message> {
        match u32::from(header.kind) {
            shared::RECORD_FACTS => return self.describe(record),
            abi::RECORD_START => _ = self.member(&read(record)),
            shared::RECORD_EXITING => {
                let record: abi::ProcessRecord = read(record);
                self.member(&record).code = Some(record.status as i32);
            }
            // A full pipe means that the session has been woken already.
            _ if tells_of_shortage(header, record) => _ = self.alarm.write(&[0]),
            _ => {}
        }
        Vec::new()
    }

    fn counters(&mut self) -> Option<abi::Counters> {
        let events = self.reader.segment.control().lost.load(Ordering::Acquire);
        Some(abi::Counters { events, ..bytemuck::Zeroable::zeroed() })
    }

    fn take_waits(&mut self) -> Vec<(abi::WaitKey, abi::Wait)> {
        Vec::new()
    }

    fn begin_generation(&mut self, generation: u32) -> bool {
        self.reader.segment.control().generation.store(generation.into(), Ordering::Release);
        true
    }
}
