//! Finds the policy of a request.

use std::{borrow::Cow, cmp::Reverse, collections::BTreeMap, sync::Arc};

use http::Method;

use super::{route::Route, when};
use crate::{
    base::{method, offload::QUICK, text::fold_if},
    policy::{Frame, Mode, Pattern, Policy, Protocol, Segment, path},
    request::{
        head::{Head, Overrides, overrides},
        key::{InvalidKey, Key},
    },
};

pub struct Routes {
    /// In the order of the file.
    listed: Vec<Arc<Route>>,
    by_method: Vec<(Method, Node)>,
    pub default: Arc<Route>,
}

type Accept<'a> = dyn FnMut(&Arc<Route>) -> bool + 'a;

#[derive(Default)]
struct Node {
    /// In the order of the file, but with the one that has no `when` last.
    here: Vec<Arc<Route>>,
    literals: BTreeMap<Vec<u8>, Node>,
    /// With the most text first.
    framed: Vec<(Frame, Node)>,
    parameter: Option<Box<Node>>,
    tail: Vec<Arc<Route>>,
}

/// The routes that may take a request, as far as its head can tell.
#[derive(Clone)]
pub struct Matched {
    pub method: Method,
    pub overrides: Overrides,
    pub first: Candidate,
    /// To try in turn, for as long as a `when` on the body does not hold.
    others: Vec<Candidate>,
}

#[derive(Clone)]
pub struct Candidate {
    pub route: Arc<Route>,
    /// The key in the headers that this route reads.
    pub key: Result<Option<Key>, InvalidKey>,
    /// Where a method override chose `route`: the route of the POST itself, which spells its address.
    pub overridden: Option<Arc<Route>>,
    /// Whether the route's key.required and dedupe_by apply. They do not to a method that is guarded
    /// only because it carries a key.
    pub covers_keyless: bool,
}

impl Candidate {
    pub fn needs_key(&self) -> bool {
        self.covers_keyless && self.route.policy.key.required
    }

    pub fn dedupes(&self) -> bool {
        self.covers_keyless && self.route.policy.dedupe_by.is_some()
    }

    /// Whether the request has a key, may have one in its body, or needs none to be looked at.
    pub fn has_grounds(&self) -> bool {
        self.key != Ok(None)
            || self.route.policy.key.field.is_some()
            || self.needs_key()
            || self.dedupes()
    }
}

impl Routes {
    /// `None` for a request that no policy covers.
    pub fn select(&self, method: Method, head: Head<'_>) -> Option<Matched> {
        let candidate = |route: &Arc<Route>, overridden: Option<&Arc<Route>>, covers_keyless| {
            let key = match route.policy.mode {
                Mode::Off => Ok(None),
                _ => Key::from_headers(head.headers, &route.policy.key),
            };
            Candidate { route: route.clone(), key, overridden: overridden.cloned(), covers_keyless }
        };
        let (tentative, own) = self.fitting(&method, head);
        let is_covered = !method::is_safe(&method) && method != Method::CONNECT;
        (is_covered || own.is_some() || !tentative.is_empty()).then_some(())?;
        let last = own.map(|route| (route, true));
        let last = last.or(is_covered.then(|| (&self.default, method::is_write(&method))));
        let usual = tentative.iter().map(|route| (route, true)).chain(last);

        let overrides = overrides(head.headers);
        let (asked_for, is_certain) = self.overriding(&method, &overrides, head);
        let spelling = Some(own.unwrap_or(&self.default));
        let usual = usual.filter(|_| !is_certain).map(|(route, all)| candidate(route, None, all));
        let mut all = asked_for.iter().map(|route| candidate(route, spelling, true)).chain(usual);
        Some(Matched { first: all.next()?, others: all.collect(), method, overrides })
    }

    /// The routes that only the body can confirm, and then the first that needs none.
    fn fitting(&self, method: &Method, head: Head<'_>) -> (Vec<Arc<Route>>, Option<&Arc<Route>>) {
        let mut tentative = Vec::new();
        let certain = self.listed(method, head.uri.path(), &mut |route| {
            let (fits, needs_body) =
                (when::fits(route, head, None), route.policy.when_needs_body());
            tentative.extend((fits && needs_body).then(|| route.clone()));
            fits && !needs_body
        });
        (tentative, certain)
    }

    /// The routes of the method that a POST asks to be taken for, and whether the last is certain.
    /// Whether the backend honours an override is not known, so one never ends a POST's guarding.
    fn overriding(
        &self,
        method: &Method,
        overrides: &Overrides,
        head: Head<'_>,
    ) -> (Vec<Arc<Route>>, bool) {
        let wanted = overrides.first().filter(|_| method == Method::POST);
        let wanted = wanted.and_then(|(_, value)| method::parse(value.to_str().ok()?.trim()));
        let Some(wanted) = wanted.filter(|it| !method::is_safe(it)) else {
            return Default::default();
        };
        let (mut routes, certain) = self.fitting(&wanted, head);
        let certain = certain.filter(|route| route.policy.mode != Mode::Off);
        routes.retain(|route| route.policy.mode != Mode::Off);
        routes.extend(certain.cloned());
        (routes, certain.is_some())
    }

    pub fn new(defaults: Policy) -> Self {
        Self { listed: Vec::new(), by_method: Vec::new(), default: Route::new(None, defaults) }
    }

    /// Fails with the label of a route that already matches the same requests.
    pub fn add(&mut self, pattern: Pattern, policy: Policy) -> Result<(), String> {
        let known = (self.by_method.iter()).position(|(method, _)| *method == pattern.method);
        let index = known.unwrap_or_else(|| {
            (self.by_method).push((pattern.method.clone(), Node::default()));
            self.by_method.len() - 1
        });
        let slot = self.by_method[index].1.slot(&pattern.segments);
        if let Some(other) = slot.iter().find(|other| other.policy.when == policy.when) {
            return Err(other.label.clone());
        }
        let route = Route::new(Some(pattern), policy);
        slot.push(route.clone());
        slot.sort_by_key(|route| route.policy.when.0.is_empty());
        self.listed.push(route);
        Ok(())
    }

    /// Whatever its `when` says.
    pub fn find(&self, method: &Method, path: &str) -> &Arc<Route> {
        self.listed(method, path, &mut |_| true).unwrap_or(&self.default)
    }

    /// The routes that could take a request, in the order in which they are tried.
    pub fn candidates(&self, method: &Method, path: &str) -> Vec<Arc<Route>> {
        let mut all = Vec::new();
        let last = self.listed(method, path, &mut |route| {
            all.push(route.clone());
            route.policy.when.0.is_empty()
        });
        all.extend(last.is_none().then(|| self.default.clone()));
        all
    }

    /// The most specific route that is accepted. From the left, a literal beats a parameter with text around it,
    /// which beats a bare parameter, which beats a tail.
    pub(super) fn listed(
        &self,
        method: &Method,
        path: &str,
        accept: &mut Accept<'_>,
    ) -> Option<&Arc<Route>> {
        let tree = self.by_method.iter().find(|(known, _)| known == method);
        tree.and_then(|(_, root)| root.find(&path::segments(path), accept))
    }

    pub fn labelled(&self, label: &[u8]) -> Option<&Arc<Route>> {
        self.iter().find(|route| route.label.as_bytes() == label)
    }

    /// Every route, the defaults last.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Arc<Route>> {
        self.listed.iter().chain([&self.default])
    }
}

impl Matched {
    /// The largest body that its routes read in a millisecond or two. GraphQL's parser is slow, a batch
    /// may have a call in every two bytes, and each call is held against each route.
    pub fn quick_size(&self) -> u64 {
        let slowness = |it: &Candidate| match it.route.read_as {
            Some(Protocol::Graphql) => 16,
            Some(Protocol::Jsonrpc | Protocol::Mcp) => 2,
            _ => 1,
        };
        QUICK / self.candidates().map(slowness).sum::<u64>().min(16)
    }

    /// Without the rivals of a route that has been chosen.
    pub fn only(mut self, route: &Arc<Route>) -> Self {
        let chosen = self.others.drain(..).find(|it| Arc::ptr_eq(&it.route, route));
        Self { first: chosen.unwrap_or(self.first), ..self }
    }

    /// In the order in which they are tried.
    pub fn candidates(&self) -> impl Iterator<Item = &Candidate> + Clone {
        [&self.first].into_iter().chain(&self.others)
    }
}

impl Node {
    fn slot(&mut self, segments: &[Segment]) -> &mut Vec<Arc<Route>> {
        match segments {
            [] => &mut self.here,
            [Segment::Tail(_), ..] => &mut self.tail,
            [Segment::Parameter(_), rest @ ..] => self.parameter.get_or_insert_default().slot(rest),
            [Segment::Framed(_, frame), rest @ ..] => {
                let frame = frame.folded();
                let rank =
                    |it: &Frame| (Reverse(it.0.len() + it.1.len()), it.0.clone(), it.1.clone());
                let known = self.framed.binary_search_by_key(&rank(&frame), |(it, _)| rank(it));
                let index = known.unwrap_or_else(|index| {
                    self.framed.insert(index, (frame, Node::default()));
                    index
                });
                self.framed[index].1.slot(rest)
            }
            [Segment::Literal(literal), rest @ ..] => {
                let literal = fold_if(true, literal).into_owned();
                self.literals.entry(literal).or_default().slot(rest)
            }
        }
    }

    fn find(&self, segments: &[Cow<'_, [u8]>], accept: &mut Accept<'_>) -> Option<&Arc<Route>> {
        let closer = match segments {
            [] => self.here.iter().find(|it| accept(it)),
            [first, rest @ ..] => (self.literals.get(&*fold_if(true, first)))
                .and_then(|node| node.find(rest, accept))
                .or_else(|| {
                    let mut fitting =
                        self.framed.iter().filter(|(frame, _)| frame.value(first).is_some());
                    fitting.find_map(|(_, node)| node.find(rest, accept))
                })
                .or_else(|| self.parameter.as_ref()?.find(rest, accept)),
        };
        closer.or_else(|| self.tail.iter().find(|it| accept(it)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::test_policy;

    fn routes(patterns: &[&str]) -> Result<Routes, String> {
        let mut routes = Routes::new(test_policy(""));
        for pattern in patterns {
            routes.add(pattern.parse()?, test_policy(""))?;
        }
        Ok(routes)
    }

    #[test]
    fn the_most_specific_route_wins_in_any_order() {
        let mut patterns = ["POST /a/{*rest}", "POST /a/{id}/c", "POST /a/b/{x}", "PUT /a"];
        for _ in 0..2 {
            let routes = routes(&patterns).unwrap();
            let label = |path| routes.find(&Method::POST, path).label.clone();
            assert_eq!(label("/a/b/c"), "POST /a/b/{x}");
            assert_eq!(label("/a/z/c"), "POST /a/{id}/c");
            assert_eq!(label("/a/b/c/d"), "POST /a/{*rest}");
            assert_eq!(label("/b"), "default");
            patterns.reverse();
        }
    }

    #[test]
    fn the_default_is_a_candidate_unless_a_route_takes_every_request() {
        let routes = crate::config::test_routes(
            "route = [{ match = 'POST /a' }, { match = 'POST /b', when = { 'query.op' = true } }]",
        );
        let has_default = |path| {
            routes.candidates(&Method::POST, path).iter().any(|it| Arc::ptr_eq(it, &routes.default))
        };
        assert_eq!(["/a", "/b", "/c"].map(has_default), [false, true, true]);
    }

    #[test]
    fn lenient_spellings_share_a_route_and_a_record() {
        let routes = routes(&["post  /deals/{id}/docs/"]).unwrap();
        let line = |path| (routes.find(&Method::POST, path)).request_line(&Method::POST, path);
        for path in [
            "/deals/Ab/docs",
            "/DEALS/Ab/Docs/",
            "//deals//Ab/docs",
            "/../x/../deals/./Ab/docs",
            "/deals/Ab/x/%2e%2E;y/docs",
            "/deals;v=1/Ab/docs;jsessionid=2",
            "/%64eals/%41b/docs",
        ] {
            assert_eq!(line(path), "POST /deals/Ab/docs", "{path}");
        }
        assert_eq!(line("/deals/ab/docs"), "POST /deals/ab/docs");
        assert_eq!(line("/deals/a%2fb/DOCS"), "POST /deals/a%2Fb/docs");
        assert_eq!(line("/Other/%c3%a9/%2541/"), "POST /Other/%C3%A9/%2541");
        assert_eq!(line("/"), "POST /");
    }

    #[test]
    fn text_around_a_parameter_beats_a_bare_one_and_loses_to_a_literal() {
        let patterns = ["POST /a/{id}", "POST /a/{id}l", "POST /a/{id}:Cancel", "POST /a/7:cancel"];
        let routes = routes(&patterns).unwrap();
        let find = |path| routes.find(&Method::POST, path);
        let labels =
            ["/a/8", "/a/l", "/a/8l", "/a/8%3ACANCEL", "/a/7:cancel"].map(|it| &find(it).label);
        assert_eq!(labels, [0, 0, 1, 2, 3].map(|index| patterns[index]));
        let path = "/A/Xy:cancel";
        assert_eq!(find(path).request_line(&Method::POST, path), "POST /a/Xy:Cancel");
        assert_eq!(find(path).parameter("id", path).unwrap(), b"Xy");
    }

    #[test]
    fn parameters_are_decoded() {
        let routes = routes(&["POST /a/{id}/{*rest}"]).unwrap();
        let path = "/a/x%20y/b//c";
        let parameter = |name| routes.find(&Method::POST, path).parameter(name, path);
        assert_eq!(parameter("id").unwrap(), b"x y");
        assert_eq!(parameter("rest").unwrap(), b"b/c");
        let name = |path| routes.find(&Method::POST, path).parameter("id", path);
        assert_eq!(
            [name("/a/r;2.txt/b"), name("/a;v=1/r;jsessionid=2/b")],
            [None, Some(b"r".into())]
        );
    }

    #[test]
    fn malformed_and_repeated_patterns_are_refused() {
        for pattern in [
            "/a",
            "* /a",
            "POST|PUT /a",
            "CONNECT /a",
            "POST a",
            "POST /a?b",
            "POST /{a",
            "POST /{}",
            "POST /{a}.{b}",
            "POST /:id",
            "POST /a/*",
            "POST /{*a}/b",
            "POST /{a}/{a}",
        ] {
            assert!(routes(&[pattern]).is_err(), "{pattern}");
        }
        let repeated = routes(&["POST /a/{x}", "POST /A/{y}/"]);
        assert_eq!(repeated.err().unwrap(), "POST /a/{x}");
    }
}
