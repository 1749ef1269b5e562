//! Reading and checking a flows file.
//!
//! A flow's keys are the options of `smpdc run`, and are checked by its parser, so the two cannot drift apart.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::error::Error;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::error::ContextKind;
use clap::{ArgAction, Args, FromArgMatches};
use itertools::Itertools;
use protocol::Validate;
use protocol::limits::check_name;
use serde::Deserialize;
use supervisor::{INSTANCES_MAX, Plan};
use toml::{Spanned, Value};
use values::pasted;

use crate::run;

const FILE_BYTES_MAX: u64 = 1 << 20;
const OWN_KEYS: [&str; 4] = ["command", "directory", "env", "after"];

type Table = BTreeMap<Spanned<String>, Value>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Contents {
    #[serde(default)]
    flows: BTreeMap<Spanned<String>, Table>,
}

/// What is wrong, and at which byte.
struct Fault(usize, String);

/// Each flow gets `daemon_variables`, which the file cannot set.
pub fn read(path: &Path, daemon_variables: &[(&str, PathBuf)]) -> Result<Vec<Plan>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read the flows file {path:?}"))?;
    ensure!(bytes.len() as u64 <= FILE_BYTES_MAX, "{path:?} is over the limit of {FILE_BYTES_MAX} bytes");
    let text = str::from_utf8(&bytes).map_err(|error| {
        anyhow!(
            "{path:?}, line {}: this is not UTF-8; save the file as that",
            1 + lines_before(&bytes, error.valid_up_to())
        )
    })?;
    // Also within a string of several lines, where a shell would take the carriage return for part of a word.
    let text = text.replace("\r\n", "\n");
    plans(&text, path.parent().unwrap_or(path), daemon_variables).map_err(|Fault(at, cause)| {
        let number = lines_before(text.as_bytes(), at);
        let hint = pasted::hint(text.lines().nth(number).unwrap_or_default());
        anyhow!("{path:?}, line {}: {}{hint}", number + 1, crate::output::line(&cause))
    })
}

fn plans(text: &str, folder: &Path, daemon_variables: &[(&str, PathBuf)]) -> Result<Vec<Plan>, Fault> {
    let Contents { flows } = toml::from_str(text)
        .map_err(|error| Fault(error.span().map_or(0, |span| span.start), error.message().into()))?;
    if flows.is_empty() {
        return Err(Fault(0, "it has no flow; begin one with a line such as [flows.train]".into()));
    }
    let (mut plans, mut instances) = (Vec::new(), 0);
    for (name, table) in &flows {
        let mut plan = plan(name, table, folder)?;
        if let Some(unknown) = plan.after.iter().find(|earlier| !flows.contains_key(earlier.as_str())) {
            return Err(at(
                table,
                "after",
                format!("`after` names {unknown:?}, which is no flow of this file"),
            ));
        }
        if let Some((name, _)) =
            daemon_variables.iter().find(|it| plan.environment.iter().any(|own| own.0 == it.0))
        {
            return Err(at(
                table,
                "env",
                format!("`env` cannot set {name}; give --socket or --data to `smpdc up`"),
            ));
        }
        plan.environment.extend(daemon_variables.iter().map(|(name, value)| (name.into(), value.into())));
        instances += 1 + plan.policy.standbys;
        if instances > INSTANCES_MAX {
            return Err(Fault(
                name.span().start,
                format!("a file has at most {INSTANCES_MAX} flows and standbys"),
            ));
        }
        plans.push(plan);
    }
    match first_in_circle(&plans) {
        Some(plan) => {
            let (table, key) =
                (&flows[plan.flow.as_str()], if plan.after.is_empty() { "near" } else { "after" });
            Err(at(
                table,
                key,
                format!("flow {} could never start: `after` and `near` go in a circle", plan.flow),
            ))
        }
        None => Ok(plans),
    }
}

fn plan(name: &Spanned<String>, table: &Table, folder: &Path) -> Result<Plan, Fault> {
    let whole = |cause: String| Fault(name.span().start, cause);
    check_name("a flow's name", name.get_ref()).map_err(|error| whole(error.message))?;
    let (mut options, mut command, mut after, mut environment) =
        (vec![format!("--flow={name}")], Vec::new(), Vec::new(), Vec::new());
    let mut directory = folder.to_owned();
    for (key, value) in table {
        let taken = match (key.get_ref().as_str(), value) {
            ("command", Value::Array(_)) => texts(key.get_ref(), value).map(|words| command = words),
            ("command", _) => {
                Err(r#"`command` is a list, such as ["python", "train.py"] or ["sh", "-c", "…"]"#.into())
            }
            ("after", _) => texts("after", value).map(|names| after = names),
            ("directory", _) => text("directory", value).map(|path| directory.push(path)),
            ("env", _) => variables(value).map(|variables| environment = variables),
            (key, _) => options_for(key, value).map(|more| options.extend(more)),
        };
        taken.map_err(|cause| Fault(key.span().start, cause))?;
    }
    let Some(program) = command.first() else { return Err(whole(format!("flow {name} has no `command`"))) };
    let path = environment.iter().find(|it| it.0 == "PATH").map(|it| it.1.clone());
    // An earlier flow may yet make the flow's own files.
    let is_first = after.is_empty();
    if is_first && !directory.is_dir() {
        return Err(at(table, "directory", format!("there is no directory {directory:?}")));
    }
    let cards = table.get("cards").and_then(Value::as_str).map(|cards| directory.join(cards));
    if let Some(cards) = cards.filter(|cards| is_first && !cards.exists()) {
        return Err(at(table, "cards", format!("there are no cards at {cards:?}")));
    }
    if (is_first || (path.is_none() && !program.contains('/'))) && !can_run(program, path, &directory) {
        return Err(at(table, "command", format!("there is no program {program:?} that this user can run")));
    }
    let words: Vec<_> = options.into_iter().chain(["--".into()]).chain(command).collect();
    let args = parse(&words).map_err(|error| whole(conflict(&error)))?;
    let arguments = ["run".into()].into_iter().chain(words).map(OsString::from).collect();
    Ok(Plan {
        environment,
        directory,
        after: after.into_iter().map(Into::into).collect(),
        ..args.plan(arguments)
    })
}

fn can_run(program: &str, path: Option<OsString>, directory: &Path) -> bool {
    let path = path.or_else(|| env::var_os("PATH")).unwrap_or("/bin:/usr/bin".into());
    let path = env::join_paths(env::split_paths(&path).map(|folder| directory.join(folder))).unwrap_or(path);
    which::which_in(program, Some(path), directory).is_ok()
}

fn lines_before(text: &[u8], at: usize) -> usize {
    text.iter().take(at).filter(|&&byte| byte == b'\n').count()
}

/// What one key says, as `smpdc run` takes it.
fn options_for(key: &str, value: &Value) -> Result<Vec<String>, String> {
    let parser = parser();
    let options = || {
        parser
            .get_arguments()
            .filter_map(|it| Some((it.get_long().filter(|&long| long != "flow")?, it.get_action())))
    };
    let Some((long, action)) = options().find(|(long, _)| *long == key.replace('_', "-")) else {
        let keys = OWN_KEYS.map(String::from).into_iter().chain(options().map(|it| it.0.replace('-', "_")));
        return Err(format!("a flow has no key {key:?}; it has {}", keys.unique().join(", ")));
    };
    let values = match (action, value) {
        (ArgAction::SetTrue, Value::Boolean(is_set)) => {
            return Ok(is_set.then(|| format!("--{long}")).into_iter().collect());
        }
        (ArgAction::SetTrue, _) => return Err(format!("`{key}` is true or false, without quotes")),
        (_, Value::Boolean(word)) => vec![word.to_string()],
        (ArgAction::Append, _) => texts(key, value)?,
        _ => vec![text(key, value)?],
    };
    let checked = |value: String| {
        let option = format!("--{long}={value}");
        let explain = |error: clap::Error| {
            let choices =
                error.get(ContextKind::ValidValue).map(ToString::to_string).filter(|it| !it.is_empty());
            let cause =
                error.source().map(ToString::to_string).or(choices.map(|it| format!("it is one of {it}")));
            cause.unwrap_or_else(|| conflict(&error))
        };
        let args = parse(&["--flow=a", &option, "--", "_"]).map_err(explain);
        let checked = args.and_then(|args| args.request().validate().map_err(|error| error.message));
        checked.map(|()| option).map_err(|cause| format!("`{key}` cannot be {value:?}: {cause}"))
    };
    values.into_iter().map(checked).collect()
}

fn parser() -> clap::Command {
    run::Args::augment_args(clap::Command::new("run").no_binary_name(true))
}

fn parse(words: &[impl AsRef<str>]) -> Result<run::Args, clap::Error> {
    run::Args::from_arg_matches(&parser().try_get_matches_from(words.iter().map(AsRef::as_ref))?)
}

fn conflict(error: &clap::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").into()
}

fn variables(value: &Value) -> Result<Vec<(OsString, OsString)>, String> {
    let table = value.as_table().ok_or(r#"`env` is a table, such as { SEED = "1" }"#)?;
    let variable = |(name, value): (&String, &Value)| match name.is_empty() || name.contains(['=', '\0']) {
        true => Err(format!("no variable can have the name {name:?}")),
        false => Ok((name.into(), text(&format!("env.{name}"), value)?.into())),
    };
    table.iter().map(variable).collect()
}

fn texts(key: &str, value: &Value) -> Result<Vec<String>, String> {
    value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice)
        .iter()
        .map(|it| text(key, it))
        .collect()
}

/// Other values have several spellings, and the one that was typed is lost by now.
fn text(key: &str, value: &Value) -> Result<String, String> {
    match value {
        Value::String(text) if text.contains('\0') => Err(format!("`{key}` cannot have a zero byte")),
        Value::String(text) => Ok(text.clone()),
        Value::Integer(number) => Ok(number.to_string()),
        other => {
            Err(format!("`{key}` takes text in quotes or a whole number, and this is a {}", other.type_str()))
        }
    }
}

fn at(table: &Table, key: &str, cause: String) -> Fault {
    Fault(table.get_key_value(key).map_or(0, |(key, _)| key.span().start), cause)
}

/// Or one that waits for such a flow.
fn first_in_circle(plans: &[Plan]) -> Option<&Plan> {
    let mut waiting: BTreeSet<_> = plans.iter().map(|plan| &plan.flow).collect();
    loop {
        let before = waiting.len();
        for plan in plans {
            if !plan.after.iter().chain(&plan.near).any(|earlier| waiting.contains(earlier)) {
                waiting.remove(&plan.flow);
            }
        }
        if waiting.len() == before {
            return plans.iter().find(|plan| waiting.contains(&plan.flow));
        }
    }
}
