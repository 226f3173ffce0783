"""An Ariadne server, and as a script its gql client."""

import sys

from ariadne import MutationType, QueryType, make_executable_schema
from ariadne.wsgi import GraphQL
from runs import count, run

SCHEMA = "type Query { runs: Int! } type Mutation { order(ref: String!): Int!, cancel(ref: String!): Int! }"
query, mutation = QueryType(), MutationType()
query.set_field("runs", lambda *_: count())
for field in ["order", "cancel"]:
    mutation.set_field(field, lambda *_, ref: run(ref))
application = GraphQL(make_executable_schema(SCHEMA, query, mutation))


def main(url: str) -> None:
    from gql import Client, gql
    from gql.transport.exceptions import TransportQueryError
    from gql.transport.requests import RequestsHTTPTransport

    def call(key: str, document: str) -> object:
        client = Client(transport=RequestsHTTPTransport(url, headers={"Idempotency-Key": key}))
        try:
            return client.execute(gql(document))
        except TransportQueryError as error:
            return (error.errors or [])[0].get("extensions", {}).get("code", "failed")

    for key, document, expected in [
        ("k", "{ runs }", {"runs": 0}),
        ("k", "mutation { order(ref: 1) }", "failed"),
        ("k", 'mutation { order(ref: "a") }', {"order": 1}),
        ("k", 'mutation { order(ref: "a") }', {"order": 1}),
        ("k", 'mutation { order(ref: "b") }', "key_reused"),
        ("k", 'mutation { cancel(ref: "a") }', {"cancel": 2}),
        ("k", "{ runs }", {"runs": 2}),
        ("c", 'mutation { order(ref: "crash") }', "failed"),
        ("c", 'mutation { order(ref: "crash") }', "outcome_unknown"),
    ]:
        answer = call(key, document)
        assert answer == expected, (document, answer)


if __name__ == "__main__":
    main(sys.argv[1])
