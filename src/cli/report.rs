//! `idemproxy report`.

use std::{io, io::Write, time::Duration};

use http::Method;
use serde_json::json;

use super::{
    BoxError, Failure, printable,
    remote::{self, Remote},
};
use crate::{
    config::{Listen, Sources},
    survey::{Endpoint, Report},
};

const WIDEST_NAME: usize = 60;

#[derive(clap::Args)]
pub struct Arguments {
    /// Prints JSON, for scripts
    #[arg(long, env = "IDEMPROXY_JSON", value_parser = clap::builder::FalseyValueParser::new())]
    json: bool,
    #[command(flatten)]
    remote: remote::Arguments,
}

pub fn run(
    arguments: &Arguments,
    admins: &[Listen],
    sources: &Sources,
    out: &mut impl Write,
) -> Result<(), Failure> {
    let report = fetch(&arguments.remote, admins, sources)?;
    match arguments.json {
        true => writeln!(out, "{:#}", json!(report))?,
        false => print(&report, out)?,
    }
    Ok(())
}

/// With no `admins`, it asks the one in the file, or the usual one.
pub fn fetch(
    remote: &remote::Arguments,
    admins: &[Listen],
    sources: &Sources,
) -> Result<Report, Failure> {
    let each = admins.iter().copied().map(Some).chain(admins.is_empty().then_some(None));
    let reports = each.map(|admin| {
        let remote = Remote::new(remote.clone(), &Sources { admin, ..sources.clone() })?;
        Ok(serde_json::from_slice(&remote.call(Method::GET, "/report", Vec::new())?)
            .map_err(BoxError::from)?)
    });
    Ok(Report::merge(reports.collect::<Result<Vec<_>, Failure>>()?))
}

fn print(report: &Report, out: &mut impl Write) -> io::Result<()> {
    if report.endpoints.is_empty() {
        return writeln!(
            out,
            "No writes have been observed. Is the proxy running with --observe, and is traffic reaching it?"
        );
    }
    let total = |count: fn(&Endpoint) -> u64| report.endpoints.iter().map(count).sum::<u64>();
    let period = humantime::format_duration(Duration::from_secs(report.seconds));
    writeln!(
        out,
        "{} writes in {period}, {} of them repeats.\n",
        total(|it| it.writes),
        total(|it| it.repeats)
    )?;
    let width = report
        .endpoints
        .iter()
        .map(|it| it.endpoint.chars().count())
        .max()
        .unwrap_or(0)
        .clamp(8, WIDEST_NAME);
    writeln!(
        out,
        "{:width$}  {:>7}  {:>7}  {:>7}  {:>9}",
        "ENDPOINT", "WRITES", "KEYED", "REPEATS", "USUAL GAP"
    )?;
    for it in &report.endpoints {
        let gap = it.median_gap_ms.map_or("-".into(), |ms| {
            if ms < 1000 { format!("{ms} ms") } else { format!("{} s", ms / 1000) }
        });
        writeln!(
            out,
            "{:width$}  {:7}  {:7}  {:7}  {gap:>9}",
            printable(&it.endpoint),
            it.writes,
            it.keyed,
            it.repeats
        )?;
        let counts = [
            (it.while_running, "came while the first ran"),
            (it.after_failure, "followed a failure"),
            (it.with_new_credentials, "had new credentials"),
            (it.would_hold, "would be held"),
            (it.would_run_twice, "would still run twice"),
        ];
        let counts = counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{count} {what}"));
        let facts: Vec<_> = counts
            .chain(it.would_refuse.iter().map(|(code, count)| format!("{count} would get {code}")))
            .collect();
        if !facts.is_empty() {
            writeln!(out, "    {}.", printable(&facts.join("; ")))?;
        }
        if it.repeats > 0 {
            writeln!(out, "    {}", printable(&it.advice))?;
        }
    }
    if report.missed > 0 {
        writeln!(
            out,
            "\n{} writes to further endpoints were not counted; routes with parameters would fold them.",
            report.missed
        )?;
    }
    writeln!(out, "\n`idemproxy init --upstream URL --admin ADDR` makes a configuration of this.")
}
