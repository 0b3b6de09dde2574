//! Spreads each user's jobs over cards and NUMA nodes, so that one fault costs a user little.

use hostler_sdk::placement::{Choice, Placement, Request};
use hostler_sdk::{Device, Result, Topology, context};

hostler_sdk::manifest!("name = 'spread-user'\nversion = '0.1.0'\noptions = []");
hostler_sdk::export_placement!(SpreadUser);

pub struct SpreadUser(Vec<Device>);

impl Placement for SpreadUser {
    fn new(topology: Topology) -> Self {
        Self(topology.devices)
    }

    fn place(&mut self, request: &Request) -> Result<Choice> {
        let user = context::requester()?.user;
        let own = context::holdings().into_iter().filter(|holding| holding.user == user);
        let own = Vec::from_iter(own.map(|holding| &self.0[holding.device as usize]));
        let devices = request.lowest(|candidate| {
            let device = &self.0[candidate.device as usize];
            let on_card = own.iter().filter(|it| card(it) == card(device)).count();
            (on_card, own.iter().filter(|it| it.numa_node == device.numa_node).count())
        });
        Ok(Choice { devices, reason: format!("the farthest from the other jobs of {user}") })
    }
}

fn card(device: &Device) -> &str {
    device.parent.as_ref().unwrap_or(&device.id)
}

#[cfg(test)]
mod tests;
