//! Finds which operation a GraphQL request would run.

use std::collections::HashMap;

use apollo_parser::{
    Parser,
    cst::{Definition, Selection, SelectionSet},
};
use serde::Deserialize;

use super::{Operation, form};

/// A syntax tree takes many times its text. Real documents have a few thousand tokens.
const MAX_TOKENS: usize = 50_000;
const MAX_DEPTH: usize = 128;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Posted {
    query: String,
    operation_name: Option<String>,
}

pub fn of_json(body: &[u8]) -> Option<Operation> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii_start();
    // serde would also take an array for the two members.
    let Posted { query, operation_name } =
        serde_json::from_slice(body).ok().filter(|_| body.starts_with(b"{"))?;
    of_document(&query, operation_name.as_deref())
}

pub fn of_form(body: &[u8]) -> Option<Operation> {
    let values = |wanted: &str| {
        form::pairs(body)
            .filter(|(name, _)| *name == wanted.as_bytes())
            .map(|(_, value)| String::from_utf8_lossy(&value).into_owned())
            .collect::<Vec<_>>()
    };
    match (&values("query")[..], &values("operationName")[..]) {
        ([query], name @ ([] | [_])) => of_document(query, name.first().map(String::as_str)),
        _ => None,
    }
}

pub fn of_document(document: &str, name: Option<&str>) -> Option<Operation> {
    let tree = Parser::new(document).token_limit(MAX_TOKENS).recursion_limit(MAX_DEPTH).parse();
    (tree.errors().len() == 0).then_some(())?;
    let (mut operations, mut fragments) = (Vec::new(), HashMap::new());
    for definition in tree.document().definitions() {
        match definition {
            Definition::OperationDefinition(it) => operations.push(it),
            Definition::FragmentDefinition(it) => {
                fragments
                    .insert(it.fragment_name()?.name()?.text().to_string(), it.selection_set()?)
                    .is_none()
                    .then_some(())?;
            }
            _ => {}
        }
    }
    if let Some(wanted) = name.filter(|name| !name.is_empty()) {
        operations.retain(|it| it.name().is_some_and(|name| name.text() == wanted));
    }
    let [operation] = &operations[..] else { return None };
    if operation.operation_type().is_none_or(|kind| kind.mutation_token().is_none()) {
        return Some(Operation::Query);
    }
    Some(Operation::Named(root_fields(operation.selection_set()?, fragments)?))
}

/// Sorted. Each fragment is entered once, however often it is spread.
fn root_fields(
    root: SelectionSet,
    mut fragments: HashMap<String, SelectionSet>,
) -> Option<Vec<String>> {
    let (mut sets, mut names) = (vec![root], Vec::new());
    while let Some(set) = sets.pop() {
        for selection in set.selections() {
            match selection {
                Selection::Field(field) => names.push(field.name()?.text().to_string()),
                Selection::InlineFragment(inline) => sets.push(inline.selection_set()?),
                Selection::FragmentSpread(spread) => {
                    sets.extend(fragments.remove(spread.fragment_name()?.name()?.text().as_str()))
                }
            }
        }
    }
    // Clients add it wherever they like.
    names.retain(|name| name != "__typename");
    names.sort_unstable();
    Some(names)
}
