//! Makes some of the fake library's GPUs H100s, which can be split.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::fake_nvml::FakeNvml;

const PROFILES: &str = include_str!("../../../host/sim/src/simulation/h100-profiles.txt");
/// The driver numbers a card's GPU instances by their places: 0 is the whole card, 1 and 2 are its
/// halves, and so on down to the eighths.
const PLACES: u32 = 15;

/// The minor of a GPU instance's capability. That of its compute instance is the next.
fn capability(minor: u32, place: u32) -> u32 {
    3 + 9 * (PLACES * minor + place)
}

impl FakeNvml<'_> {
    /// Call it before `plug_in`. The card is whole, and no capability has its node yet.
    pub fn make_splittable(self, minor: u32) -> Result<()> {
        let driver = self.0.join("root/proc/driver");
        fs::create_dir_all(driver.join("nvidia-caps"))?;
        let minors = driver.join("nvidia-caps/mig-minors");
        let mut minors = File::options().create(true).append(true).open(minors)?;
        for place in 0..PLACES {
            let outer = capability(minor, place);
            for (inner, number) in [("", outer), ("/ci0", outer + 1)] {
                writeln!(minors, "gpu{minor}/gi{place}{inner}/access {number}")?;
                let folder = format!("nvidia/capabilities/gpu{minor}/mig/gi{place}{inner}");
                let facts = format!("DeviceFileMinor: {number}\nDeviceFileMode: 292\n");
                fs::create_dir_all(driver.join(&folder))?;
                fs::write(driver.join(folder).join("access"), facts + "DeviceFileModify: 1\n")?;
            }
        }
        fs::write(self.0.join("root/proc/devices"), "Character devices:\n 62 nvidia-caps\n")?;
        Ok(fs::write(self.mig_state(minor), "0 0\n")?)
    }

    /// The library's lines for a card, if it can be split. Making a part takes a moment.
    pub(crate) fn mig_lines(self, minor: u32) -> Option<String> {
        let state = self.mig_state(minor);
        let slow = "slow nvmlGpuInstanceCreateComputeInstance 0.03";
        let lines = format!("memory 81559\nmig off\nmig-state {}\n{slow}\n", state.display());
        state.exists().then_some(lines + PROFILES)
    }

    fn mig_state(self, minor: u32) -> PathBuf {
        self.0.join(format!("mig-{minor}"))
    }

    /// If this file exists, the library adds `[TIME, PLACE]` to it for each change of the card.
    pub fn mig_changes(self, minor: u32) -> PathBuf {
        self.mig_state(minor).with_extension("changes")
    }

    /// The node that only the owner of this part needs.
    pub fn part_node(self, minor: u32, place: u32) -> PathBuf {
        self.0.join(format!("root/dev/nvidia-caps/nvidia-cap{}", capability(minor, place) + 1))
    }

    /// The profile ids of a card's finished parts, or `None` if it is whole.
    pub fn parts(self, minor: u32) -> Result<Option<Vec<u32>>> {
        let state = fs::read_to_string(self.mig_state(minor))?;
        let finished = state.lines().skip(1).filter(|line| line.ends_with(" 1"));
        let profiles = finished.map(|line| line.split(' ').next()?.parse().ok());
        let profiles = profiles.collect::<Option<_>>().context("cannot read the card's state")?;
        Ok(state.starts_with('1').then_some(profiles))
    }

    /// Destroys a card's parts and keeps its mode, as a reset does.
    pub fn reset(self, minor: u32) -> Result<()> {
        let file = self.mig_state(minor);
        let Ok(state) = fs::read_to_string(&file) else { return Ok(()) };
        let draft = file.with_extension("reset");
        fs::write(&draft, String::from_iter(state.split_inclusive('\n').take(1)))?;
        Ok(fs::rename(draft, file)?)
    }
}
