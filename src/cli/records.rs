//! `idemproxy records`.

use std::{collections::BTreeMap, io::Write, path::PathBuf};

use clap::{Subcommand, ValueEnum};
use http::Method;
use serde_json::json;

use super::{
    Failure,
    remote::{
        Remote, {self},
    },
};
use crate::{
    admin::{Listing, Resolution, State, Summary},
    base::{BoxError, digest::RecordId, one_or_many::OneOrMany},
    config::Sources,
    request::Key,
};

const EXAMPLES: &str = "\
Examples:
  idemproxy records list --state unknown
  idemproxy records list --key order-17 --json
  idemproxy records release ID
  idemproxy records resolve ID --status 201 --body '{\"id\": 17}'";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Prints JSON, for scripts
    #[arg(long, global = true, env = "IDEMPROXY_JSON", value_parser = clap::builder::FalseyValueParser::new())]
    json: bool,
    #[command(flatten)]
    remote: remote::Arguments,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Lists records
    List {
        /// Only those in this state
        #[arg(long, ignore_case = true)]
        state: Option<State>,
        /// Only those of this idempotency key
        #[arg(long)]
        key: Option<String>,
    },
    /// Shows a record or a reference
    Show { id: RecordId },
    /// Frees a key or a reference, so that its write can run again
    Release { id: RecordId },
    /// Gives an unknown record the answer that retries will get
    Resolve {
        id: RecordId,
        /// The answer's status
        #[arg(long)]
        status: u16,
        /// A header, as "Name: value". A JSON body gets its Content-Type unless one is given
        #[arg(long = "header", short = 'H', value_parser = parse_header)]
        headers: Vec<(String, String)>,
        /// The answer's body
        #[arg(long, conflicts_with = "body_file")]
        body: Option<String>,
        /// A file that holds the answer's body
        #[arg(long, value_name = "FILE")]
        body_file: Option<PathBuf>,
    },
}

pub fn run(arguments: Arguments, sources: &Sources, out: &mut impl Write) -> Result<(), Failure> {
    let remote = Remote::new(arguments.remote, sources)?;
    let (id, result) = match arguments.action {
        Action::List { state, key } => return Ok(list(&remote, state, key, arguments.json, out)?),
        Action::Show { id } => return Ok(show(&remote, id, arguments.json, out)?),
        Action::Release { id } => {
            remote.call(Method::DELETE, &format!("/records/{id}"), Vec::new())?;
            (id, "released")
        }
        Action::Resolve { id, status, headers, body, body_file } => {
            let read = |path: PathBuf| {
                let text = std::fs::read_to_string(&path);
                text.map_err(|error| Failure::Usage(format!("{}: {error}", path.display())))
            };
            let body = body_file.map(read).transpose()?.or(body).unwrap_or_default();
            let resolution = json!(resolution(status, headers, &body)).to_string();
            remote.call(Method::PUT, &format!("/records/{id}/response"), resolution.into())?;
            (id, "resolved")
        }
    };
    match arguments.json {
        true => writeln!(out, "{}", json!({ "id": id.to_string(), "result": result }))?,
        false => writeln!(out, "{result} {id}")?,
    }
    Ok(())
}

/// Prints each page as it comes, since there may be millions of records.
fn list(
    remote: &Remote,
    state: Option<State>,
    key: Option<String>,
    as_json: bool,
    out: &mut impl Write,
) -> Result<(), BoxError> {
    let state = state.map(name).unwrap_or_default();
    // The key itself need not cross the network.
    let digest = key.map(|key| Key::digest_of_header(key.as_bytes()).to_string());
    let query = format!("state={state}&key_digest={}", digest.unwrap_or_default());
    let (mut cursor, mut count) = (Some(String::new()), 0);
    while let Some(from) = cursor {
        let page =
            remote.call(Method::GET, &format!("/records?{query}&cursor={from}"), Vec::new())?;
        let page: Listing = serde_json::from_slice(&page)?;
        for record in &page.records {
            match (as_json, count) {
                (true, 0) => write!(out, "{{\"records\":[\n{}", serde_json::to_string(record)?)?,
                (true, _) => write!(out, ",\n{}", serde_json::to_string(record)?)?,
                (false, _) => {
                    if count == 0 {
                        row(["ID", "STATE", "STATUS", "CREATED", "REQUEST"], out)?;
                    }
                    table_row(record, out)?;
                }
            }
            count += 1;
        }
        cursor = page.next;
    }
    match (as_json, count) {
        (true, 0) => writeln!(out, "{{\"records\":[],\"next\":null}}")?,
        (true, _) => writeln!(out, "\n],\"next\":null}}")?,
        (false, 0) => writeln!(out, "no records")?,
        (false, _) => {}
    }
    Ok(())
}

fn table_row(record: &Summary, out: &mut impl Write) -> std::io::Result<()> {
    let status = record.status.map_or("-".into(), |status| status.to_string());
    let request = match (&record.method, &record.path, &record.record) {
        (Some(method), Some(path), _) => format!("{method} {path}"),
        (.., Some(record)) => format!("taken by {record}"),
        _ => "-".into(),
    };
    let created = record.created_at.as_deref().unwrap_or("-");
    row([&record.id, &name(record.state), &status, created, &request], out)
}

fn row(
    [id, state, status, created, request]: [&str; 5],
    out: &mut impl Write,
) -> std::io::Result<()> {
    writeln!(out, "{id:32}  {state:10}  {status:6}  {created:20}  {request}")
}

fn show(
    remote: &Remote,
    id: RecordId,
    as_json: bool,
    out: &mut impl Write,
) -> Result<(), BoxError> {
    let record = remote.call(Method::GET, &format!("/records/{id}"), Vec::new())?;
    if as_json {
        return Ok(writeln!(out, "{}", std::str::from_utf8(&record)?)?);
    }
    let fields: BTreeMap<&str, &serde_json::value::RawValue> = serde_json::from_slice(&record)?;
    for (name, value) in fields.iter().filter(|(_, value)| value.get() != "null") {
        writeln!(out, "{name:14}  {}", value.get().trim_matches('"'))?;
    }
    Ok(())
}

fn resolution(status: u16, given: Vec<(String, String)>, body: &str) -> Resolution {
    let body = body.trim_start_matches('\u{feff}').to_owned();
    let mut headers = BTreeMap::<String, Vec<String>>::new();
    for (name, value) in given {
        headers.entry(name).or_default().push(value);
    }
    if serde_json::from_str::<serde::de::IgnoredAny>(&body).is_ok() {
        (headers.entry("content-type".into())).or_insert(vec!["application/json".into()]);
    }
    let headers = (headers.into_iter()).map(|(name, values)| (name, OneOrMany::Many(values)));
    let headers = headers.collect();
    Resolution { status, headers, body }
}

fn parse_header(line: &str) -> Result<(String, String), &'static str> {
    let (name, value) = line.split_once(':').ok_or("write it as \"Name: value\"")?;
    Ok((name.trim().to_lowercase(), value.trim().to_owned()))
}

fn name(state: State) -> String {
    let value = state.to_possible_value();
    value.map(|it| it.get_name().into()).unwrap_or_default()
}
