//! Starts the device plugin's tasks, and answers kubelet's calls.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::yield_now;
use tokio::time::timeout;

use crate::delivery::Forecast;
use crate::kubelet::Call;
use crate::pods::Pods;
use crate::{DevicePlugin, allocation, offering, preference, starting};

const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(2);

/// Waits briefly for the pods that hold devices already, so that nobody else gets those.
pub async fn start(plugin: &Arc<DevicePlugin>) {
    plugin.specs.settle().await;
    tokio::spawn(plugin.specs.clone().run());
    let mut pods = Pods::new(plugin);
    let _ = timeout(FIRST_LIST_TIMEOUT, pods.reconcile()).await;
    let (calls, called) = mpsc::channel(16);
    tokio::spawn(offering::run(plugin.clone(), calls));
    tokio::spawn(answer(plugin.clone(), pods, called));
}

/// Calls and polls run one at a time, so an allocation is never compared with an older list of
/// pods.
async fn answer(plugin: Arc<DevicePlugin>, mut pods: Pods, mut called: mpsc::Receiver<Call>) {
    // `Allocate` carries no reason, so the reason comes from the last preference.
    let mut preferred = preference::Preferred::default();
    let mut forecast = None;
    loop {
        let call = tokio::select! {
            call = called.recv() => call,
            () = pods.follow() => continue,
        };
        // If kubelet has disconnected, it fails the pod, and the unused lease expires.
        match call {
            Some(Call::Prefer { resource, question, reply }) => {
                preferred = preference::prefer(&plugin, &resource, &question).await;
                drop(reply.send(preferred.ids.clone()));
                // Once that answer is on its way, the vendor is asked while kubelet reads it.
                yield_now().await;
                forecast = Some(Forecast::new(&plugin, &resource, &preferred.ids));
            }
            Some(Call::Allocate { resource, ids, reply }) => {
                let (reason, forecast) = (preferred.reason_for(&ids), forecast.take());
                let delivery =
                    allocation::allocate(&plugin, &mut pods, &resource, &ids, reason, forecast)
                        .await;
                if let Err(why) = &delivery {
                    tracing::warn!(resource, "a pod is refused: {}", hostler_core::printable(why));
                }
                drop(reply.send(delivery));
            }
            Some(Call::PreStart { resource, ids, reply }) => {
                let started = starting::start(&plugin, &mut pods, &resource, &ids).await;
                if let Err(why) = &started {
                    let why = hostler_core::printable(why);
                    tracing::warn!(resource, "a container may not start: {why}");
                }
                drop(reply.send(started));
            }
            None => return,
        }
    }
}
