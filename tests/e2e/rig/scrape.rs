//! Reads `/metrics` as a scraper would.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use super::{Rig, until};

pub struct Scrape {
    pub head: String,
    pub text: String,
    pub samples: Vec<Sample>,
}

#[derive(Debug)]
pub struct Sample {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

impl Rig {
    pub fn scrape(&self) -> Scrape {
        Scrape::from(UnixStream::connect(self.path("socket")).unwrap())
    }

    /// The first scrape in which the series that [`Scrape::all`] picks add up to this.
    #[track_caller]
    pub fn scrape_when(&self, series: &str, sum: f64) -> Scrape {
        let reached = || Some(self.scrape()).filter(|scrape| scrape.sum(series) == Some(sum));
        until(&format!("{series} is {sum}"), reached)
    }
}

impl Scrape {
    pub fn from(mut stream: impl Read + Write) -> Self {
        write!(stream, "GET /metrics HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        let (head, text) = response.split_once("\r\n\r\n").unwrap();
        assert!(head.starts_with("HTTP/1.1 200"), "{response}");
        let samples = text.lines().filter(|line| !line.starts_with('#')).map(sample).collect();
        Self { head: head.into(), text: text.into(), samples }
    }

    /// The samples of a name without its `hostler_`, and with some labels: `devices health=healthy`.
    pub fn all(&self, series: &str) -> Vec<&Sample> {
        let mut words = series.split(' ');
        let name = format!("hostler_{}", words.next().unwrap());
        let labels = Vec::from_iter(words.map(|word| word.split_once('=').unwrap()));
        let has = |it: &&Sample| {
            labels.iter().all(|&(label, value)| it.labels.get(label).is_some_and(|it| it == value))
        };
        self.samples.iter().filter(|it| it.name == name).filter(has).collect()
    }

    /// `None` if there is no such series.
    pub fn sum(&self, series: &str) -> Option<f64> {
        self.all(series).iter().map(|sample| sample.value).reduce(|sum, value| sum + value)
    }

    #[track_caller]
    pub fn has(&self, sums: &[(&str, f64)]) -> &Self {
        for &(series, sum) in sums {
            let found = self.sum(series);
            let is_near = found.is_some_and(|found| (found - sum).abs() < 1e-9);
            assert!(is_near, "{series} is {found:?}, not {sum}");
        }
        self
    }

    #[track_caller]
    pub fn lacks(&self, all: &[&str]) -> &Self {
        for series in all {
            assert!(self.all(series).is_empty(), "{:?}", self.all(series));
        }
        self
    }
}

fn sample(line: &str) -> Sample {
    let (series, value) = line.rsplit_once(' ').unwrap();
    let (name, mut rest) = series.split_once('{').unwrap_or((series, "}"));
    let mut labels = BTreeMap::new();
    while rest != "}" {
        let (label, quoted) = rest.trim_start_matches(',').split_once('=').unwrap();
        // The format's three escapes are among JSON's.
        let mut texts = serde_json::Deserializer::from_str(quoted).into_iter::<String>();
        assert_eq!(labels.insert(label.into(), texts.next().unwrap().unwrap()), None, "{line}");
        rest = &quoted[texts.byte_offset()..];
    }
    Sample { name: name.into(), labels, value: value.parse().unwrap() }
}
