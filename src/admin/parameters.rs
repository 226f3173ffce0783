//! The query of a request to the admin port.

use std::{fmt, str::FromStr};

use super::{Problem, State, bad_request};

/// One that is empty counts as left out.
pub struct Parameters(Vec<(String, Vec<u8>)>);

impl Parameters {
    pub fn parse(query: &str, known: &[&str]) -> Result<Self, Problem> {
        let decode =
            |text: &str| percent_encoding::percent_decode_str(&text.replace('+', " ")).collect();
        let pairs = query.split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        let pairs: Vec<(_, Vec<u8>)> =
            pairs.map(|(name, value)| (name.to_owned(), decode(value))).collect();
        match pairs.iter().all(|(name, value)| value.is_empty() || known.contains(&name.as_str())) {
            true => Ok(Self(pairs)),
            false => Err(bad_request(format!("the parameters are {}", known.join(", ")))),
        }
    }

    /// Even if it is empty.
    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(it, _)| it == name)
    }

    pub fn bytes(&self, name: &str) -> Option<&[u8]> {
        self.0
            .iter()
            .rfind(|(it, value)| it == name && !value.is_empty())
            .map(|(_, value)| &value[..])
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.bytes(name).map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }

    pub fn get<T: FromStr<Err: fmt::Display>>(&self, name: &str) -> Result<Option<T>, Problem> {
        self.text(name)
            .map(|text| text.parse())
            .transpose()
            .map_err(|error| bad_request(format!("{name}: {error}")))
    }

    pub fn state(&self) -> Result<Option<State>, Problem> {
        let state =
            self.text("state").map(|text| serde_json::from_value(text.to_lowercase().into()));
        state.transpose().map_err(|error| bad_request(format!("state: {error}")))
    }
}
