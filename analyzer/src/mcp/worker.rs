//! Runs one analysis at a time, and stops waiting for it on time.
//!
//! An analysis cannot be interrupted. One that is late goes on, and asking the same question again
//! collects its answer, so a long capture can still be explained within a client's patience.

use anyhow::{Result, bail};
use serde_json::Value;
use std::time::Duration;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

#[derive(Default)]
pub(super) struct Worker {
    /// The question being worked on, or whose answer was never collected.
    current: Mutex<Option<(String, JoinHandle<Result<Value>>)>>,
}

impl Worker {
    pub async fn run(
        &self,
        question: String,
        time: Duration,
        work: impl FnOnce() -> Result<Value> + Send + 'static,
    ) -> Result<Value> {
        let answer = async {
            let mut current = self.current.lock().await;
            if let Some((asked, task)) = current.as_mut()
                && *asked != question
            {
                let _ = task.await;
                *current = None;
            }
            let start = || (question, tokio::task::spawn_blocking(work));
            let answer = (&mut current.get_or_insert_with(start).1).await;
            *current = None;
            answer?
        };
        match tokio::time::timeout(time, answer).await {
            Ok(answer) => answer,
            Err(_) => bail!(
                "no answer within {}; the work goes on, so repeat this call to collect it. \
                 `since`, `pid` and `device` make a question cheaper",
                humantime::format_duration(time)
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc;

    const BRIEF: Duration = Duration::from_millis(1);
    const AMPLE: Duration = Duration::from_secs(600);

    #[tokio::test]
    async fn a_late_answer_goes_to_the_same_question_only() {
        for (next, expected) in [("first", 1), ("second", 2)] {
            let (worker, (release, held)) = (Worker::default(), mpsc::channel());
            let late = worker.run("first".into(), BRIEF, move || Ok(held.recv()?)).await;
            assert!(late.unwrap_err().to_string().contains("repeat this call"));
            release.send(Value::from(1)).unwrap();
            let answer = worker.run(next.into(), AMPLE, || Ok(2.into())).await;
            assert_eq!(answer.unwrap(), expected);
        }
    }
}
