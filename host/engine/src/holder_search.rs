//! Lets the leases that end together share one search for the processes that have their devices
//! open.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use hostler_core::DeviceNode;
use hostler_linux::HolderCache;
use tokio::sync::oneshot;

use crate::runtime::{lock, off_thread};

/// For each set of nodes, the processes that have one open.
type Answer = Result<Vec<BTreeSet<i32>>, String>;
type Question = (Vec<Vec<DeviceNode>>, oneshot::Sender<Answer>);

#[derive(Default)]
pub struct HolderSearch {
    questions: Mutex<Vec<Question>>,
    /// Held during a search.
    turn: tokio::sync::Mutex<()>,
    cache: Arc<Mutex<HolderCache>>,
}

impl HolderSearch {
    /// Its lock is held for a whole search, so take it only on the thread pool.
    pub fn cache(&self) -> Arc<Mutex<HolderCache>> {
        self.cache.clone()
    }

    /// The answer comes from a search that begins after this call, so it misses no holder.
    pub async fn find(&self, sets: Vec<Vec<DeviceNode>>) -> Answer {
        let (sender, mut answer) = oneshot::channel();
        lock(&self.questions).push((sets, sender));
        let answer = tokio::select! {
            biased;
            answer = &mut answer => answer,
            turn = self.turn.lock() => {
                let questions = std::mem::take(&mut *lock(&self.questions));
                let cache = self.cache();
                // The thread answers them all, even if this caller stops waiting.
                off_thread(move || answer_all(&cache, questions)).await;
                drop(turn);
                answer.await
            }
        };
        answer.unwrap_or_else(|_| Err("the search for processes was cut short".into()))
    }
}

fn answer_all(cache: &Mutex<HolderCache>, questions: Vec<Question>) {
    if questions.is_empty() {
        return;
    }
    let all = Vec::from_iter(questions.iter().flat_map(|(sets, _)| sets.iter().cloned()));
    let mut found = lock(cache).find(&all).map(Vec::into_iter).map_err(|error| error.to_string());
    for (sets, sender) in questions {
        let own = found.as_mut().map(|found| found.take(sets.len()).collect());
        // The lease may have been discarded meanwhile.
        let _ = sender.send(own.map_err(|error| error.clone()));
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use hostler_core::Scope;

    use super::*;

    #[tokio::test]
    async fn each_caller_of_a_shared_search_gets_the_holders_of_its_own_nodes() {
        let open = tempfile::NamedTempFile::new().unwrap();
        let closed = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let [open_nodes, closed_nodes] = [open.path(), &closed].map(|path| {
            let (path, claim) = (path.into(), path.into());
            vec![DeviceNode { path, claim, scope: Scope::Exclusive, number: None }]
        });
        let output = open.reopen().unwrap();
        let mut holder = Command::new("cat").stdin(Stdio::piped()).stdout(output).spawn().unwrap();
        let search = HolderSearch::default();
        let answers = tokio::join!(
            search.find(vec![closed_nodes.clone()]),
            search.find(vec![closed_nodes.clone(), open_nodes.clone()]),
            search.find(vec![open_nodes, closed_nodes]),
        );
        let pid = holder.id().cast_signed();
        holder.wait().unwrap();
        let held =
            |answer: Answer| Vec::from_iter(answer.unwrap().iter().map(|it| it.contains(&pid)));
        let answers = [answers.0, answers.1, answers.2].map(held);
        assert_eq!(answers, [vec![false], vec![false, true], vec![true, false]]);
    }
}
