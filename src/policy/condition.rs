//! `response.release_if` and `response.unknown_if`.

use http::StatusCode;

use super::{
    FieldPattern, Regex, Statuses, is_set, scalar_text,
    select::{Document, Followed},
};

#[derive(Clone, PartialEq)]
pub enum Condition {
    Field(FieldPattern, Test),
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

/// How many repeats of an XML element, or items at a `*`, must meet a test.
#[derive(Clone, Copy, PartialEq)]
pub enum Repeats {
    Any,
    All,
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

    fn document(&self) -> &Document<'a> {
        self.document.get_or_init(|| Document::parse(self.body))
    }
}

impl Condition {
    pub fn fit(&self, answer: &Evidence<'_>, repeats: Repeats) -> Fit {
        let by = |fit, holds: bool| if holds { fit } else { Fit::No };
        match self {
            Self::Field(path, test) => {
                let document = answer.document();
                let is_xml = matches!(document, Document::Xml(_));
                let fits = document.follow_each(path).into_iter().map(|it| test.fit(it, is_xml));
                if repeats == Repeats::All { fits.min() } else { fits.max() }.unwrap_or(Fit::No)
            }
            Self::Contains(text) => {
                by(Fit::ByText, memchr::memmem::find(answer.body, text.as_bytes()).is_some())
            }
            Self::Status(statuses) => by(Fit::ByShape, Statuses::contain(statuses, answer.status)),
            Self::All(all) => {
                let fits = all
                    .iter()
                    .map(|it| Some(it.fit(answer, repeats)).filter(|&fit| fit != Fit::No));
                fits.collect::<Option<Vec<_>>>()
                    .and_then(|fits| fits.into_iter().max())
                    .unwrap_or(Fit::No)
            }
            Self::Any(any) => any.iter().map(|it| it.fit(answer, repeats)).max().unwrap_or(Fit::No),
            // A field that cannot be read may well be there.
            Self::Not(condition) if repeats == Repeats::All && condition.is_blind(answer) => {
                Fit::No
            }
            Self::Not(condition) => {
                let opposite = if repeats == Repeats::All { Repeats::Any } else { Repeats::All };
                by(Fit::ByShape, condition.fit(answer, opposite) == Fit::No)
            }
        }
    }

    /// Whether it tests a field that cannot be read.
    fn is_blind(&self, answer: &Evidence<'_>) -> bool {
        self.reaches(answer, |end| matches!(end, Followed::Unreadable | Followed::TooMany))
    }

    /// Whether it tests a field that has more items than are read, any of which may meet it.
    pub fn is_cut_short(&self, answer: &Evidence<'_>) -> bool {
        self.reaches(answer, |end| matches!(end, Followed::TooMany))
    }

    fn reaches(&self, answer: &Evidence<'_>, is_it: fn(&Followed<'_>) -> bool) -> bool {
        match self {
            Self::Field(path, _) => answer.document().follow_each(path).iter().any(is_it),
            Self::Contains(_) | Self::Status(_) => false,
            Self::All(each) | Self::Any(each) => each.iter().any(|it| it.reaches(answer, is_it)),
            Self::Not(condition) => condition.reaches(answer, is_it),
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
    fn an_answer_that_does_not_parse_is_not_known_to_lack_a_field() {
        let lacks_id = Condition::Not(Condition::Field("id".parse().unwrap(), Test::IsSet).into());
        for (body, is_certain) in
            [("{}", true), ("<r/>", true), ("", false), (r#"<b>Deprecated</b>{"id":7}"#, false)]
        {
            let answer = Evidence::new(StatusCode::OK, body.as_bytes());
            let holds = [Repeats::Any, Repeats::All].map(|it| lacks_id.fit(&answer, it) != Fit::No);
            assert_eq!(holds, [true, is_certain], "{body}");
        }
    }

    #[test]
    fn xml_is_tested_in_each_repeat_of_an_element() {
        let busy = || Test::Equals("busy".into());
        for (path, test, inside, [by_any, by_all]) in [
            ("r.o.id", Test::IsAbsent, "<o><id>1</id></o><o/>", [true, false]),
            ("r.o.id", Test::IsAbsent, "<o/><o><x/></o>", [true, true]),
            ("r.e.@code", busy(), "<e code='a'/><e code='busy'/>", [true, false]),
            ("r.e.0.@code", busy(), "<e code='a'/><e code='busy'/>", [false, false]),
            ("r.code", busy(), "<code>busy</code><code>busy</code>", [true, true]),
            ("r.failed", Test::IsSet, "<failed> False </failed>", [false, false]),
            ("r.failed", Test::IsSet, "<failed>true</failed>", [true, true]),
        ] {
            let body = format!("<r>{inside}</r>");
            let answer = Evidence::new(StatusCode::OK, body.as_bytes());
            let holds = |it: &Condition| {
                [Repeats::Any, Repeats::All].map(|repeats| it.fit(&answer, repeats) != Fit::No)
            };
            let condition = Condition::Field(path.parse().unwrap(), test);
            assert_eq!(holds(&condition), [by_any, by_all], "{path} in {body}");
            assert_eq!(holds(&Condition::Not(condition.into())), [!by_all, !by_any]);
        }
    }
}
