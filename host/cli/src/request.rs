//! The flags that say which devices are wanted.

use std::str::FromStr;

use anyhow::bail;
use clap::Args;
use hostler_api::{RequestSpec, TOPO_POLICY};
use hostler_core::{Amount, Amounts, Comparison, Selector, size};

use crate::gres::{self, Gres};

/// The group of flags from which a command needs at least one.
pub const REQUIRED_GROUP: &str = "devices-wanted";
/// The group of all these flags.
pub const ALL_GROUP: &str = "request";

#[derive(Args)]
#[group(id = ALL_GROUP, multiple = true)]
#[group(args = ["gpus", "resource", "device", "share", "gpu_memory", "model", "min_memory", "label",
    "attribute", "linked", "connected_by", "same_numa", "queue", "placement", "option", "image", "gres"])]
pub struct Flags {
    /// The number of GPUs: 0 for none, or a fraction like 0.25 to share one
    #[arg(long, value_name = "N", group = REQUIRED_GROUP)]
    #[arg(allow_negative_numbers = true, value_parser = gpus)]
    gpus: Option<Amount>,
    /// The number of devices of a resource or class, like nvidia.com/gpu=2; may be repeated
    #[arg(long, value_name = "NAME=N", group = REQUIRED_GROUP, value_parser = resource)]
    resource: Vec<(String, Amount)>,
    /// The same in Slurm's spelling, like gpu:2 or gpu:a100:2; repeat it or use commas
    #[arg(long, value_name = "NAME[:MODEL][:N]", group = REQUIRED_GROUP, value_delimiter = ',')]
    #[arg(value_parser = gres::parse)]
    gres: Vec<Gres>,
    /// A device that the lease must include, by id, index or PCI address; repeat it or use commas
    #[arg(long, value_name = "ID", group = REQUIRED_GROUP, value_delimiter = ',')]
    device: Vec<String>,
    /// Book only this fraction of each GPU, like 0.5
    #[arg(long, value_name = "FRACTION", conflicts_with = "gpu_memory", value_parser = amount)]
    share: Option<Amount>,
    /// Book only this much of each GPU's memory, like 10G; used alone, it asks for one GPU
    #[arg(long, value_name = "SIZE", group = REQUIRED_GROUP, value_parser = size::parse)]
    gpu_memory: Option<u64>,
    /// Use only GPUs of this model, like a100; repeat it or use commas to allow several
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    model: Vec<String>,
    /// Use only GPUs with at least this much memory, as `hostler status` shows it, like 40G
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    min_memory: Option<u64>,
    /// Use only GPUs with this label; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair::<String>)]
    label: Vec<(String, String)>,
    /// Use only GPUs with such an attribute, like 'compute-capability>=8.0'; may be repeated
    #[arg(long, value_name = "COMPARISON")]
    attribute: Vec<Comparison>,
    /// Use only GPUs that reach each other over this kind of link, like xgmi, also in several hops
    #[arg(long, value_name = "KIND")]
    connected_by: Option<String>,
    /// Use only GPUs that are all linked to each other, for example by NVLink, NVSwitch or XGMI
    #[arg(long, visible_alias = "nvlink")]
    linked: bool,
    /// Use only devices that are on the same NUMA node
    #[arg(long)]
    same_numa: bool,
    /// The queue to use [default: the one that lists you or your group]
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// The placement policy, like topology or spread [default: the one that NVIDIA_TOPO_POLICY=PACK
    /// or SPREAD selects, or else the queue's]
    #[arg(long, value_name = "POLICY")]
    placement: Option<String>,
    /// An option to pass to the plugins; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair::<String>)]
    option: Vec<(String, String)>,
    /// The image to load onto the leased FPGAs, from the operator's folder of images
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
}

fn amount(text: &str) -> Result<Amount, String> {
    let expected = "expected a whole number of devices, 0 or more, or a fraction like 0.25";
    text.trim().parse::<f64>().ok().and_then(|n| n.try_into().ok()).ok_or(expected.into())
}

/// Answers the forms that Slurm's and Docker's `--gpus` take with ours.
fn gpus(text: &str) -> Result<Amount, String> {
    amount(text).map_err(|expected| match text.trim().split_once(':') {
        Some(("gpu", _)) => format!("that is the form of --gres; write --gres {}", text.trim()),
        Some((model, count)) if amount(count).is_ok() => {
            format!("the model has its own flag; write --gpus {count} --model {model}")
        }
        _ if text.contains(',') || text.contains("device=") => {
            format!("{expected}; to name devices, write --device 0,1")
        }
        _ => expected,
    })
}

fn resource(text: &str) -> Result<(String, Amount), String> {
    let (name, number) = text.split_once('=').ok_or("expected NAME=N, like nvidia.com/gpu=2")?;
    Ok((name.trim().into(), amount(number)?))
}

/// Reads the id of a lease or a job.
pub fn id(text: &str) -> Result<u64, String> {
    let expected = "give a number from `hostler jobs` or `hostler leases`, like 12";
    match text.trim() {
        "" => Err(format!("the id is empty, perhaps because a variable is not set; {expected}")),
        number => number.parse().map_err(|_| format!("that is not an id; {expected}")),
    }
}

pub fn pair<T: FromStr>(text: &str) -> Result<(String, T), &'static str> {
    let pair = text.split_once('=').and_then(|(name, it)| Some((name.into(), it.parse().ok()?)));
    pair.ok_or("expected NAME=VALUE")
}

impl Flags {
    pub fn spec(&self) -> anyhow::Result<RequestSpec> {
        let implied = self.resource.is_empty() && self.gres.is_empty() && self.device.is_empty();
        let gpus = self.gpus.or(implied.then_some(Amount::ONE));
        let mut resources = Amounts::from_iter(gpus.map(|amount| ("gpu".to_owned(), amount)));
        let of_gres = self.gres.iter().map(|gres| (gres.name.clone(), gres.amount));
        for (name, amount) in self.resource.iter().cloned().chain(of_gres) {
            if resources.insert(name.clone(), amount).is_some() {
                bail!("{name} is asked for twice; give its amount only once");
            }
        }
        let model = self.gres.iter().find_map(|gres| gres.model.as_ref());
        if model.is_some() && !self.model.is_empty() {
            bail!(
                "--gres and --model both name a model; to allow several, write --model a100,h100"
            );
        }
        let mut select = Selector {
            models: self.model.iter().chain(model).map(|name| name.trim().into()).collect(),
            min_memory: self.min_memory,
            attributes: self.attribute.clone(),
            connected_by: self.connected_by.as_ref().map(|kind| kind.trim().into()),
            linked: self.linked,
            same_numa: self.same_numa,
            ..Default::default()
        };
        for (name, value) in &self.label {
            let earlier = select.labels.insert(name.clone(), value.clone());
            if earlier.is_some_and(|earlier| earlier != *value) {
                bail!("--label gives two values for {name}, but a device has only one");
            }
        }
        let inherited = std::env::var(TOPO_POLICY).ok().filter(|word| !word.is_empty());
        let image = self.image.clone().map(|name| ("image".into(), name));
        let options = inherited.map(|word| (TOPO_POLICY.into(), word)).into_iter();
        Ok(RequestSpec {
            devices: self.device.iter().map(|name| name.trim().into()).collect(),
            options: options.chain(self.option.iter().cloned()).chain(image).collect(),
            share: self.share,
            memory: self.gpu_memory,
            queue: self.queue.clone(),
            placement: self.placement.clone(),
            resources,
            select,
            ..RequestSpec::default()
        })
    }
}
