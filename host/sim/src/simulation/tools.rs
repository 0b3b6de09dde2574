//! The vendors' programs that reset a GPU, as a simulated node answers them.

use std::fs;

use hostler_core::Value;
use hostler_linux::nvml::Gpu;
use hostler_linux::program::Output;

use super::Simulation;

/// Exit codes of `nvidia-smi`, from its manual.
const NOT_FOUND: i32 = 6;
const FELL_OFF_THE_BUS: i32 = 15;
const OTHER_ERROR: i32 = 255;

/// An exit code, and what was printed.
type Refusal = (i32, String);

impl Simulation {
    /// The programs that [`Self::tool`] answers for.
    pub const TOOLS: [&str; 2] = ["nvidia-smi", "amd-smi"];

    /// `command` is an executable's file name and its arguments. `None` if it is not simulated.
    pub fn tool(&self, command: &[String]) -> Option<Output> {
        let outcome = match Vec::from_iter(command.iter().map(String::as_str))[..] {
            ["nvidia-smi", "--gpu-reset"] => self.reset_nvidia(None),
            ["nvidia-smi", "--gpu-reset", "-i", pci] => self.reset_nvidia(Some(pci)),
            // The simulated driver keeps its GPUs started in either mode.
            ["nvidia-smi", "-i", pci, "-pm", "0" | "1"] => {
                self.nvidia_gpus(Some(pci)).map(|_| "All done.".into())
            }
            ["amd-smi", "reset", "--gpureset", "--gpu", pci] => self.reset_amd(pci),
            _ => return None,
        };
        let (status, said) = outcome.map_or_else(|refusal| refusal, |said| (0, said));
        Some(Output { status, stdout: format!("{said}\n").into(), stderr: Vec::new() })
    }

    /// The GPU at an address, or all of them.
    fn nvidia_gpus(&self, pci: Option<&str>) -> Result<Vec<Gpu>, Refusal> {
        let mut gpus = self.nvml().map(|snapshot| snapshot.gpus.clone()).unwrap_or_default();
        gpus.retain(|gpu| pci.is_none_or(|pci| gpu.pci == pci));
        match gpus.iter().find(|gpu| self.is_lost(&gpu.pci)) {
            Some(gpu) => Err((FELL_OFF_THE_BUS, format!("GPU {} is lost.", gpu.pci))),
            None if gpus.is_empty() => Err((NOT_FOUND, "No devices were found".into())),
            None => Ok(gpus),
        }
    }

    fn reset_nvidia(&self, pci: Option<&str>) -> Result<String, Refusal> {
        let gpus = self.nvidia_gpus(pci)?;
        for gpu in &gpus {
            let why = if gpu.processes.as_ref().is_some_and(|all| !all.is_empty()) {
                "In use by another client"
            } else if pci.is_some() && needs_its_peers(gpu) {
                "Its NVLink peers must be reset with it"
            } else {
                continue;
            };
            return Err((OTHER_ERROR, format!("GPU {} could not be reset: {why}", gpu.pci)));
        }
        for gpu in &gpus {
            self.reset(&gpu.pci).map_err(|error| (OTHER_ERROR, error.to_string()))?;
        }
        Ok("All done.".into())
    }

    /// The driver keeps its counts of errors through a reset.
    fn reset_amd(&self, pci: &str) -> Result<String, Refusal> {
        let vendor = self.root().join("sys/bus/pci/devices").join(pci).join("vendor");
        if !fs::read_to_string(vendor).is_ok_and(|vendor| vendor.trim() == "0x1002") {
            return Err((OTHER_ERROR, format!("Can not find a device: '{pci}'")));
        }
        for what in ["GPU reset begin!", "GPU reset(1) succeeded!"] {
            let logged = self.log(&format!("amdgpu {pci}: amdgpu: {what}"));
            logged.map_err(|error| (OTHER_ERROR, error.to_string()))?;
        }
        Ok("GPU_RESET: Successfully reset GPU".into())
    }
}

/// The rule of `nvidia-smi`'s manual, in which Ampere has the compute capability 8.
fn needs_its_peers(gpu: &Gpu) -> bool {
    let text = |name| match gpu.attributes.get(name) {
        Some(Value::Text(text)) => text.as_str(),
        _ => "",
    };
    let major = text("compute-capability").split('.').next().and_then(|it| it.parse::<u32>().ok());
    match major {
        Some(..8) => !gpu.nvlinks.is_empty(),
        Some(8) => text("fabric-manager") == "stopped",
        _ => false,
    }
}
