//! Reads Slurm's `--gres`.

use hostler_core::Amount;

const FORMS: &str = "expected NAME[:MODEL][:N], like gpu:2 or gpu:a100:2";

#[derive(Clone, Debug, PartialEq)]
pub struct Gres {
    /// A class or a resource.
    pub name: String,
    pub model: Option<String>,
    pub amount: Amount,
}

/// Also reads the spelling of Slurm's reports, like `gres/gpu:a100=2`.
pub fn parse(text: &str) -> Result<Gres, String> {
    let text = text.trim();
    let text = text.strip_prefix("gres/").or(text.strip_prefix("gres:")).unwrap_or(text);
    let fields = Vec::from_iter(text.split([':', '=']).map(str::trim));
    let is_number = |field: &str| field.bytes().all(|byte| b"0123456789.-".contains(&byte));
    let (name, model, count) = match fields[..] {
        _ if fields.contains(&"") || is_number(fields[0]) => return Err(FORMS.into()),
        ["none"] => ("gpu", None, "0"),
        [name] => (name, None, "1"),
        [name, count] if is_number(count) => (name, None, count),
        [name, model] => (name, Some(model), "1"),
        [name, model, count] => (name, Some(model), count),
        _ => return Err(FORMS.into()),
    };
    let name = if name.eq_ignore_ascii_case("gpu") { "gpu" } else { name };
    if matches!(name, "mps" | "shard") {
        return Err("for part of a GPU, write --gpus 0.5 or --gpu-memory 10G".into());
    }
    if model.is_some() && name != "gpu" {
        return Err(format!("only gpu takes a model; write {name}:2 for two devices"));
    }
    let Ok(count @ ..=1_000_000) = count.parse::<u32>() else {
        return Err(format!(
            "the count is a whole number, like {name}:2; for part of a GPU, write --gpus 0.5"
        ));
    };
    Ok(Gres { name: name.into(), model: model.map(Into::into), amount: Amount::of(count) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurms_forms_are_read() {
        for (text, name, model, count) in [
            ("gpu", "gpu", None, 1),
            (" GPU:2", "gpu", None, 2),
            ("gpu:a100", "gpu", Some("a100"), 1),
            ("gpu:2080ti:4", "gpu", Some("2080ti"), 4),
            ("gpu:4090:1", "gpu", Some("4090"), 1),
            ("gres/gpu:a100=2", "gpu", Some("a100"), 2),
            ("gres:gpu:2", "gpu", None, 2),
            ("nvidia.com/gpu:2", "nvidia.com/gpu", None, 2),
            ("none", "gpu", None, 0),
        ] {
            let (name, model) = (name.into(), model.map(Into::into));
            assert_eq!(parse(text), Ok(Gres { name, model, amount: Amount::of(count) }));
        }
    }

    #[test]
    fn what_has_no_reading_is_refused_with_a_form_that_works() {
        for (text, form) in [
            ("", "gpu:2"),
            ("2", "gpu:2"),
            ("gpu:", "gpu:2"),
            ("gpu:-1", "gpu:2"),
            ("gpu:2:a100", "gpu:2"),
            ("gpu:a:b:2", "gpu:a100:2"),
            ("gpu:0.5", "--gpus 0.5"),
            ("shard:2", "--gpus 0.5"),
            ("nic:mlx:1", "nic:2"),
        ] {
            assert!(parse(text).unwrap_err().contains(form), "{text}");
        }
    }

    #[test]
    fn fuzzing_gives_requests_that_read_back() {
        hostler_test_support::fuzz::run(&["gpu:a100:2", "gres/gpu=4", "none", "fpga"], |mutant| {
            let Ok(gres) = parse(&mutant.text()) else { return false };
            let model = gres.model.as_ref().map(|model| format!(":{model}")).unwrap_or_default();
            assert_eq!(parse(&format!("gres/{}{model}:{}", gres.name, gres.amount)), Ok(gres));
            true
        });
    }
}
