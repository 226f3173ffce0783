"""A Django form with CSRF protection and a session. An order takes until the file `go` exists."""

# Django has no types.
# mypy: disable-error-code="import-untyped"

import time
from collections.abc import Callable
from pathlib import Path

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template import Engine, RequestContext
from django.urls import path
from runs import count, run

FORM = '<form method="post">{% csrf_token %}<input name="item" value="7"><button>Order</button></form>'


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def order(request: HttpRequest) -> HttpResponse:
    if request.method != "POST":
        return HttpResponse(Engine().from_string(FORM).render(RequestContext(request)))
    request.session["order"] = run("order")
    until(Path("go").exists)
    return HttpResponseRedirect("/done")


def done(request: HttpRequest) -> HttpResponse:
    return HttpResponse(f"Your session has order {request.session.get('order')}")


def ran(_request: HttpRequest) -> HttpResponse:
    until(count)
    return HttpResponse()


settings.configure(
    ALLOWED_HOSTS=["127.0.0.1"],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
    ],
    ROOT_URLCONF=__name__,
    SECRET_KEY="for tests",
    SESSION_ENGINE="django.contrib.sessions.backends.signed_cookies",
)
urlpatterns = [path("", order), path("done", done), path("ran", ran)]
application = get_wsgi_application()
