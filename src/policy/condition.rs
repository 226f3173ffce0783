//! `response.release_if` and `response.unknown_if`.

use http::StatusCode;

use super::{
    FieldPath, Regex, Statuses, is_set, scalar_text,
    select::{Document, Followed},
};

#[derive(Clone, PartialEq)]
pub enum Condition {
    Field(FieldPath, Test),
    Contains(String),
    Status(Vec<Statuses>),
    All(Vec<Condition>),
    Any(Vec<Condition>),
    Not(Box<Condition>),
}

#[derive(Clone, PartialEq)]
pub enum Test {
    IsSet,
    IsAbsent,
    IsNull,
    Equals(String),
    Contains(String),
    Matches(Regex),
}

/// How a condition holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    No,
    ByShape,
    /// By what the answer says in so many words, which a gateway's error page would not.
    ByText,
}

/// An answer with its body decoded, whose syntax is found out once at most.
pub struct Evidence<'a> {
    status: StatusCode,
    body: &'a [u8],
    document: std::cell::OnceCell<Document<'a>>,
}

impl<'a> Evidence<'a> {
    pub fn new(status: StatusCode, body: &'a [u8]) -> Self {
        Self { status, body, document: Default::default() }
    }
}

impl Condition {
    pub fn fit(&self, answer: &Evidence<'_>) -> Fit {
        let by = |fit, holds: bool| if holds { fit } else { Fit::No };
        match self {
            Self::Field(path, test) => {
                let document = answer.document.get_or_init(|| Document::parse(answer.body));
                let is_xml = matches!(document, Document::Xml(_));
                let fits = document.follow_each(path).into_iter().map(|it| test.fit(it, is_xml));
                let needs_all = matches!(test, Test::IsAbsent | Test::IsNull);
                if needs_all { fits.min() } else { fits.max() }.unwrap_or(Fit::No)
            }
            Self::Contains(text) => {
                by(Fit::ByText, memchr::memmem::find(answer.body, text.as_bytes()).is_some())
            }
            Self::Status(statuses) => by(Fit::ByShape, Statuses::contain(statuses, answer.status)),
            Self::All(all) => {
                let fits = all.iter().map(|it| Some(it.fit(answer)).filter(|&fit| fit != Fit::No));
                fits.collect::<Option<Vec<_>>>()
                    .and_then(|fits| fits.into_iter().max())
                    .unwrap_or(Fit::No)
            }
            Self::Any(any) => any.iter().map(|it| it.fit(answer)).max().unwrap_or(Fit::No),
            Self::Not(condition) => by(Fit::ByShape, condition.fit(answer) == Fit::No),
        }
    }
}

impl Test {
    fn fit(&self, followed: Followed<'_>, is_xml: bool) -> Fit {
        let value = match followed {
            Followed::Value(value) => value,
            Followed::Empty | Followed::Missing if *self == Self::IsAbsent => return Fit::ByShape,
            _ => return Fit::No,
        };
        let text = || scalar_text(&value).unwrap_or_else(|| value.get().into());
        let (fit, holds) = match self {
            Self::IsSet if is_xml && text().eq_ignore_ascii_case("false") => (Fit::ByShape, false),
            Self::IsSet => (Fit::ByShape, is_set(&value)),
            Self::IsAbsent => (Fit::ByShape, false),
            Self::IsNull => (Fit::ByShape, value.get() == "null"),
            Self::Equals(expected) => (Fit::ByText, text() == *expected),
            Self::Contains(part) => (Fit::ByText, text().contains(part)),
            Self::Matches(pattern) => (Fit::ByText, pattern.is_match(&text())),
        };
        if holds { fit } else { Fit::No }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn xml_meets_a_test_as_json_would_however_often_an_element_repeats() {
        let timeout = || Test::Equals("timeout".into());
        for (path, test, inside, holds) in [
            ("r.order.id", Test::IsAbsent, "<order><id>1</id></order><order/>", false),
            ("r.order.id", Test::IsAbsent, "<order/><order><x/></order>", true),
            ("r.error.@code", timeout(), "<error code='a'/><error code='timeout'/>", true),
            ("r.error.0.@code", timeout(), "<error code='a'/><error code='timeout'/>", false),
            ("r.code", timeout(), "<code>timeout</code><code>a</code>", true),
            ("r.failed", Test::IsSet, "<failed> False </failed>", false),
            ("r.failed", Test::IsSet, "<failed>true</failed>", true),
        ] {
            let body = format!("<r>{inside}</r>");
            let answer = Evidence::new(StatusCode::OK, body.as_bytes());
            let fit = Condition::Field(path.parse().unwrap(), test).fit(&answer);
            assert_eq!(fit != Fit::No, holds, "{path} in {body}");
        }
    }
}
