//! Cards that can be split, and their layouts.

use hostler_core::{DeviceId, LeaseId};
use hyper::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::client::escaped;
use crate::{Client, Error};

/// A card is a row of equal slots, and each part takes some that are next to each other.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Card {
    pub id: DeviceId,
    /// Its name in a sentence, like `gpu 3`.
    pub label: String,
    pub model: String,
    pub pci: Option<String>,
    /// It is 0 if the card's plugin has not managed to describe it.
    pub slots: u32,
    pub profiles: Vec<Profile>,
    /// Whether it can be leased only in parts. A split card may have none.
    pub split: bool,
    pub parts: Vec<Part>,
    /// The layout that Hostler keeps it in, if an admin has set one.
    pub layout: Option<String>,
    /// Whether it is split and joined for requests.
    pub on_demand: bool,
    pub state: CardState,
    /// What it waits for, or what has failed.
    pub reason: Option<String>,
    pub simulated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum CardState {
    /// Nothing needs doing to it.
    Ready,
    Changing,
    /// Something is in the way of its layout.
    Waiting,
    /// The daemon tries again by itself.
    Failed,
}

/// One kind of part.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Profile {
    pub name: String,
    /// The resource of the devices that it becomes.
    pub resource: String,
    /// How many devices one such part becomes.
    pub devices: u32,
    /// The bytes of memory of each.
    pub memory: Option<u64>,
    /// How many slots it takes.
    pub size: u32,
    /// The slots at which it may begin.
    pub starts: Vec<u32>,
    /// How many the card can have at once.
    pub most: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Part {
    pub profile: String,
    /// Its first slot.
    pub start: u32,
    /// Empty if it is only half made.
    pub devices: Vec<DeviceId>,
    /// Whether Hostler made it. Hostler removes no other part.
    pub own: bool,
    pub leases: Vec<LeaseId>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewLayout {
    /// Like `3g.20gb,2x1g.5gb`, `cpx` or `whole`.
    pub layout: String,
}

fn route(device: &str) -> String {
    format!("/v1/devices/{}/layout", escaped(device))
}

impl Client {
    pub async fn cards(&mut self) -> Result<Vec<Card>, Error> {
        self.get("/v1/partitions").await
    }

    pub async fn card(&mut self, device: &str) -> Result<Card, Error> {
        self.get(&route(device)).await
    }

    /// It answers once the layout is stored. The card's `state` tells when it has been made.
    pub async fn set_layout(&mut self, device: &str, layout: &str) -> Result<Card, Error> {
        self.post(&route(device), &NewLayout { layout: layout.into() }).await
    }

    pub async fn forget_layout(&mut self, device: &str) -> Result<Card, Error> {
        self.without_body(Method::DELETE, &route(device)).await
    }
}
