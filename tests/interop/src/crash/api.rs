//! Calls the daemon without starting a process, for the questions that the campaign asks often.

use anyhow::Result;
use hostler_api::{Client, Error};
use tokio::runtime;

const SOCKET: &str = "/run/hostler/hostler.sock";

pub fn call<T>(request: impl AsyncFnOnce(&mut Client) -> Result<T, Error>) -> Result<T> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(runtime.block_on(request(&mut Client::new(SOCKET.as_ref())))?)
}

pub fn leases() -> Result<Vec<hostler_api::Lease>> {
    call(async |client| client.leases().await)
}
