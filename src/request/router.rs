//! Finds the policy of a request.

use std::{borrow::Cow, cmp::Reverse, collections::BTreeMap, sync::Arc};

use http::{HeaderMap, Method, Uri};

use super::{
    gaps::{UnseenFields, reads_fields},
    rules::Rules,
    values::overrides,
};
use crate::{
    base::{method, text::fold_if},
    policy::{
        ErrorFormat, Frame, Mode, NamedBy, OnStoreError, Pattern, Policy, Protocol, Segment,
        ValueName, path,
    },
    telemetry::RouteCounters,
};

/// One `match` with its policy, or the defaults.
pub struct Route {
    /// Names the route in logs and metrics.
    pub label: String,
    pub pattern: Option<Pattern>,
    pub policy: Policy,
    pub rules: Rules,
    pub counters: RouteCounters,
    pub(super) reads_graphql: bool,
    /// Whether a keyed write can be addressed and replayed with nothing known of its body's content.
    pub replays_unparsed: bool,
    pub unseen_fields: UnseenFields,
}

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

/// The route of a request that may be guarded.
#[derive(Clone)]
pub struct Matched {
    pub route: Arc<Route>,
    pub method: Method,
    /// Where a method override chose `route`: the route of the POST itself, which spells its address.
    pub overridden: Option<Arc<Route>>,
    /// Whether the route's key.required and dedupe_by apply. They do not to a method that is guarded
    /// only because it carries a key.
    pub covers_keyless: bool,
    /// Where `route` has a `when` on the body: the routes to try after it, the next one last.
    pub fallbacks: Vec<Matched>,
}

impl Routes {
    /// `None` for a request that no policy covers.
    pub fn select(&self, method: Method, uri: &Uri, request: &HeaderMap) -> Option<Matched> {
        // Those that only the body can confirm, and the first that needs none.
        let candidates = |method: &Method, may_be_off: bool| {
            let (mut tentative, mut is_off) = (Vec::new(), false);
            let certain = self.listed(method, uri.path(), &mut |route| {
                let (fits, needs_body) =
                    (route.fits_head(uri, request), route.policy.when_needs_body());
                is_off = route.policy.mode == Mode::Off && !may_be_off;
                tentative.extend((fits && needs_body && !is_off).then(|| route.clone()));
                fits && !needs_body
            });
            (tentative, certain.filter(|_| !is_off))
        };
        let matched = |route: &Arc<Route>, overridden, covers_keyless| Matched {
            route: route.clone(),
            method: method.clone(),
            overridden,
            covers_keyless,
            fallbacks: Vec::new(),
        };
        let (tentative, own) = candidates(&method, true);
        let is_covered = !method::is_safe(&method) && method != Method::CONNECT;
        let last = match own {
            Some(route) => Some(matched(route, None, true)),
            None => is_covered.then(|| matched(&self.default, None, method::is_write(&method))),
        };
        // Whether the backend honours an override is not known, so one never ends a POST's guarding.
        let wanted = (method == Method::POST).then(|| overrides(request).next()).flatten();
        let wanted = wanted.and_then(|(_, value)| method::parse(value.to_str().ok()?.trim()));
        let (mut others, other) = wanted
            .filter(|it| !method::is_safe(it))
            .map(|it| candidates(&it, false))
            .unwrap_or_default();
        others.extend(other.cloned());
        if tentative.is_empty() && others.is_empty() {
            return last;
        }
        let spelling = own.unwrap_or(&self.default);
        let mut all: Vec<_> =
            others.iter().map(|route| matched(route, Some(spelling.clone()), true)).collect();
        if other.is_none() {
            all.extend(tentative.iter().map(|route| matched(route, None, true)).chain(last));
        }
        all.reverse();
        all.pop().map(|first| Matched { fallbacks: all, ..first })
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
    /// This one, and those that would be tried after it.
    pub fn candidates(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.fallbacks.iter().rev())
    }

    /// Moves on to the next route. `false` if no policy covers the request.
    pub fn fall_back(&mut self) -> bool {
        let Some(next) = self.fallbacks.pop() else { return false };
        *self = Self { fallbacks: std::mem::take(&mut self.fallbacks), ..next };
        true
    }
}

fn replays_unparsed(policy: &Policy) -> bool {
    let is_addressed_by_body = policy.protocol.is_some() || policy.when_needs_body();
    let answers_from_body =
        !policy.response.echo.is_empty() || policy.error_format == ErrorFormat::Jsonrpc;
    // A body without the fields is counted as a gap, on a retry too.
    let counts_gaps = reads_fields(policy, true);
    // Where the bytes then differ, these would ask the upstream or a failing store a second time.
    let is_costly_to_repeat = matches!(policy.caller.named_by, NamedBy::Lookup(_))
        || policy.on_store_error == OnStoreError::Forward;
    !(is_addressed_by_body || answers_from_body || counts_gaps || is_costly_to_repeat)
}

impl Route {
    fn new(pattern: Option<Pattern>, policy: Policy) -> Arc<Self> {
        let label =
            (pattern.as_ref()).map_or("default".into(), |it| format!("{it}{}", policy.when));
        Arc::new(Self {
            counters: RouteCounters::new(&label),
            label,
            pattern,
            rules: Rules::new(&policy),
            reads_graphql: policy.protocol == Some(Protocol::Graphql)
                || policy.values_read().any(|it| *it == ValueName::Mutation),
            replays_unparsed: replays_unparsed(&policy),
            unseen_fields: UnseenFields::new(&policy),
            policy,
        })
    }

    /// `POST /orders/17`: the same text for every spelling of a request that this route matched.
    pub fn request_line(&self, method: &Method, path: &str) -> String {
        let mut line = String::with_capacity(path.len() + 8);
        line.push_str(method.as_str());
        line.push(' ');
        let (sent, expected) = (path::segments(path), self.segments());
        let segments = (sent.iter().enumerate()).map(|(index, sent)| match expected.get(index) {
            Some(Segment::Literal(literal)) => Cow::from(&literal[..]),
            Some(Segment::Framed(_, frame)) => {
                [&frame.0, frame.value(sent).unwrap_or_default(), &frame.1].concat().into()
            }
            _ => Cow::from(&sent[..]),
        });
        path::write(segments, &mut line);
        line
    }

    /// Whether both routes give a request that is spelled as either expects the same line.
    pub fn spells_like(&self, other: &Self) -> bool {
        let mut pairs = self.segments().iter().zip(other.segments());
        pairs.all(|pair| match pair {
            (Segment::Literal(a), Segment::Literal(b)) => a == b,
            (Segment::Framed(_, a), Segment::Framed(_, b)) => a == b,
            _ => true,
        })
    }

    /// The decoded value of a `{parameter}` in a path that this route matched. It has none if a `;`
    /// follows, since the backend may or may not take the rest for part of it.
    pub fn parameter(&self, name: &str, path: &str) -> Option<Vec<u8>> {
        let index = self.pattern.as_ref()?.position(name)?;
        let is_tail = matches!(self.segments()[index], Segment::Tail(_));
        let is_cut = |&(depth, rest): &(usize, &str)| {
            (depth == index + 1 || (is_tail && depth > index))
                && !rest.to_lowercase().starts_with("jsessionid=")
        };
        self.parameter_as_matched(name, path).filter(|_| !path::parameters(path).iter().any(is_cut))
    }

    /// The same, without whatever follows a `;`.
    pub(super) fn parameter_as_matched(&self, name: &str, path: &str) -> Option<Vec<u8>> {
        let (index, sent) = (self.pattern.as_ref()?.position(name)?, path::segments(path));
        match &self.segments()[index] {
            Segment::Framed(_, frame) => Some(frame.value(sent.get(index)?)?.to_vec()),
            Segment::Tail(_) => Some(sent.get(index..)?.join(&b'/')),
            _ => Some(sent.get(index)?.to_vec()),
        }
    }

    fn segments(&self) -> &[Segment] {
        self.pattern.as_ref().map_or(&[], |p| &p.segments)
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
