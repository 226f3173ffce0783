//! Explains why two bodies have different fingerprints.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::value::RawValue;

use super::{
    Format, ReadError, Route,
    fingerprint::Scope,
    form,
    head::HeadDigest,
    json,
    media_type::Syntax,
    mime::{LineEnds, PartReader},
    multipart, read_body,
    rules::Position,
};
use crate::{base::text::fold_if, policy::BodyComparison};

/// One line for each place where the bodies differ; none if the route takes them for the same.
pub fn differences(route: &Route, bodies: [(&Format, &[u8]); 2]) -> Result<Vec<String>, ReadError> {
    let limit = route.policy.max_body.0;
    let [first, second] = bodies.map(|(format, body)| read_body(route, format, &body, limit));
    let (first, second) = (first?.current, second?.current);
    let has_fields = first.has_fields && second.has_fields;
    if first.digest == second.digest || route.policy.compare.body == BodyComparison::Ignore {
        return Ok(Vec::new());
    }
    let (root, mut lines) = (route.rules.root(), Vec::new());
    if route.policy.compare.body == BodyComparison::Canonical {
        let as_json = |(format, body): (&Format, &[u8])| {
            matches!(format.syntax(&route.policy), Syntax::Json).then_some(())?;
            let body = &*format.charset.map_or(Some(body.into()), |it| it.decode(body))?;
            json::parse(body, root)?.digest?;
            let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
            serde_json::from_slice::<Box<RawValue>>(body).ok()
        };
        if let [Some(a), Some(b)] = bodies.map(as_json) {
            compare_json("", root, [Some(&a), Some(&b)], &mut lines);
        } else if let [Some(a), Some(b)] = bodies.map(|(format, body)| fields(route, format, body))
        {
            let names: BTreeSet<_> = a.keys().chain(b.keys()).collect();
            let differing = names.into_iter().filter(|&n| a.get(n) != b.get(n));
            lines.extend(differing.map(|name| {
                let how = match (a.contains_key(name), b.contains_key(name)) {
                    (true, false) => "only in the first",
                    (false, true) => "only in the second",
                    _ => "differs",
                };
                format!("{}: {how}", String::from_utf8_lossy(name).escape_debug())
            }));
            if lines.is_empty() {
                lines.push("the names with [] in them come in another order".into());
            }
        }
    }
    let is_xml = |(format, _): &(&Format, _)| matches!(format.syntax(&route.policy), Syntax::Xml);
    if has_fields
        && bodies.iter().all(is_xml)
        && route.policy.compare.body == BodyComparison::Canonical
    {
        lines = compare_xml(route, bodies.map(|(_, body)| body));
    }
    if lines.is_empty() {
        let [(_, a), (_, b)] = bodies;
        let same = a.iter().zip(b).take_while(|(a, b)| a == b).count();
        lines.push(format!(
            "byte {}: differs. Bytes are compared under `compare.body = \"exact\"`, for other media \
             types, and when a body is malformed, repeats a name or nests too deeply",
            same + 1
        ));
    }
    Ok(lines)
}

/// Whether `dedupe_by` would take the bodies for one write.
pub fn share_a_keyless_record(route: &Route, bodies: [(&Format, &[u8]); 2]) -> bool {
    let (head, ()) = http::Request::new(()).into_parts();
    let [first, second] = bodies.map(|(format, body)| {
        let body = read_body(route, format, &body, route.policy.max_body.0).ok()?;
        Some(
            HeadDigest::new(route, &head, &Scope::default())
                .keyless(route.policy.dedupe_by.as_ref()?, &body)
                .current,
        )
    });
    first.is_some() && first == second
}

/// The values of a form or an upload by name.
fn fields(
    route: &Route,
    format: &Format,
    mut body: &[u8],
) -> Option<BTreeMap<Vec<u8>, Vec<Vec<u8>>>> {
    let root = route.rules.root();
    let (mut entries, _) = match format.syntax(&route.policy) {
        Syntax::Form => form::entries(body, root, format.charset)?,
        Syntax::Upload { boundary } => multipart::entries(
            &mut PartReader::new(&mut body, boundary, LineEnds::CrlfOrLf)?,
            root,
        )?,
        Syntax::Json | Syntax::Xml | Syntax::Parts { .. } | Syntax::Opaque => return None,
    };
    let mut fields = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in entries.sorted() {
        fields.entry(name.into()).or_default().push(value.into());
    }
    Some(fields)
}

fn compare_xml(route: &Route, bodies: [&[u8]; 2]) -> Vec<String> {
    let ([a, b], mut lines) =
        (bodies.map(|body| crate::policy::select(body, None).found()), Vec::new());
    compare_json("", route.rules.root(), [a.as_deref(), b.as_deref()], &mut lines);
    if lines.is_empty() {
        lines.push(
            "they differ in a namespace, a type, the order of elements, or space around text"
                .into(),
        );
    }
    lines
}

fn compare_json(
    path: &str,
    position: Position<'_>,
    values: [Option<&RawValue>; 2],
    lines: &mut Vec<String>,
) {
    let [a, b] = values.map(|value| json::parse(value?.get().as_bytes(), position)?.digest);
    if position.is_ignored() || a == b {
        return;
    }
    let below = |step: &str| format!("{path}.{}", step.escape_debug());
    let elements = |value: Option<&RawValue>| -> Option<Vec<Box<RawValue>>> {
        serde_json::from_str(value?.get()).ok()
    };
    let members = |value: Option<&RawValue>| {
        let members: BTreeMap<String, Box<RawValue>> = serde_json::from_str(value?.get()).ok()?;
        let by_compared_name = members.into_iter().map(|(name, value)| {
            let compared = fold_if(position.fold_names, name.as_bytes()).into_owned();
            (compared, (name, value))
        });
        Some(by_compared_name.collect::<BTreeMap<_, _>>())
    };
    if let [Some(a), Some(b)] = values.map(elements) {
        for index in 0..a.len().max(b.len()) {
            let values = [&a, &b].map(|side| side.get(index).map(|value| &**value));
            let path = below(&index.to_string());
            compare_json(&path, position.element(index), values, lines);
        }
    } else if let [Some(a), Some(b)] = values.map(members) {
        for (compared, (name, _)) in b.iter().chain(&a).collect::<BTreeMap<_, _>>() {
            let values = [&a, &b].map(|side| side.get(compared).map(|(_, value)| &**value));
            compare_json(&below(name), position.member(compared), values, lines);
        }
    } else {
        let [a, b] = values.map(|value| value.map_or("nothing".into(), excerpt));
        let path = path.strip_prefix('.').unwrap_or("the body");
        lines.push(format!("{path}: {a} in the first, {b} in the second"));
    }
}

fn excerpt(value: &RawValue) -> String {
    let mut text: String = value.get().lines().map(str::trim).collect();
    if let Some((cut, _)) = text.char_indices().nth(60) {
        text.replace_range(cut.., "...");
    }
    text
}
