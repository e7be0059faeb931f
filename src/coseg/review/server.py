"""`coseg review`: a loopback HTTP server with token authentication, and the launch of the browser."""

import html
import secrets
import socket
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from tempfile import NamedTemporaryFile

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Mount
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coseg.errors import CosegError
from coseg.review.actions import Review
from coseg.review.routes import Routes

LOOPBACK_HOST = "127.0.0.1"
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_REDIRECT_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="refresh" content="0; url={url}">
<title>coseg review</title>
<a href="{url}">Open the review</a>
</html>
"""


class AccessControlMiddleware:
    """Rejects requests without `token` and cross-origin requests, and adds SECURITY_HEADERS to responses.

    The token is the first segment of every path, since a cookie would also be sent to the host's other ports.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        headers, app = Headers(scope=scope), self._app
        request_token = scope["raw_path"].removeprefix(b"/").split(b"/")[0]
        expected_origin = f"http://{headers['host']}"  # with any port, since `ssh -L` may change it
        if not secrets.compare_digest(request_token, self._token):
            app = PlainTextResponse("Invalid token. Open the whole address that coseg review printed.", 403)
        elif headers.get("origin", expected_origin) != expected_origin:
            app = PlainTextResponse("Cross-origin requests are not allowed.", 403)
        await app(scope, receive, send_with_headers)


def open_listener(port: int) -> socket.socket:
    """Listen on `port` of the loopback interface, or on any free port if it is 0."""
    try:
        return socket.create_server((LOOPBACK_HOST, port))
    except OSError as error:
        cause = error.strerror and error.strerror.partition(" (")[0]
        raise CosegError(f"cannot listen on port {port}: {cause}; choose another with --port") from None


class PageServer(uvicorn.Server):
    """Serves `review` on `listener` at `url`, until it is interrupted or `should_exit` is set."""

    def __init__(self, review: Review, listener: socket.socket) -> None:
        token = secrets.token_hex(16)
        self.url = f"http://{LOOPBACK_HOST}:{listener.getsockname()[1]}/{token}/"
        self._listener, self._routes = listener, Routes(review)
        app = Starlette(
            routes=[Mount(f"/{token}", routes=self._routes.list_routes())],
            middleware=[
                Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK_HOST, "localhost"]),
                Middleware(AccessControlMiddleware, token=token),
            ],
        )
        super().__init__(
            uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", proxy_headers=False)
        )

    def run_until_stopped(self) -> None:
        with closing(self._routes.save_task):
            self.run([self._listener])


@contextmanager
def open_in_browser(url: str) -> Iterator[None]:
    """Open `url` through a redirect file with mode 0600, which is deleted when the block exits.

    Other users of the machine can read the browser's arguments, but not that file.
    """
    with NamedTemporaryFile("w", encoding="utf-8", prefix="coseg-review-", suffix=".html") as redirect_file:
        redirect_file.write(_REDIRECT_PAGE.format(url=html.escape(url)))
        redirect_file.flush()
        # On a thread, because the call blocks until a console browser or a BROWSER command exits.
        file_url = Path(redirect_file.name).as_uri()
        threading.Thread(target=webbrowser.open, args=[file_url], daemon=True).start()
        yield


def serve_review(output_directory: Path, port: int, open_browser: bool, cores: int | None) -> None:
    """Serve a review of `output_directory` on `port` until SIGINT. A rerun uses `cores` cores."""
    with (
        open_listener(port) as listener,
        closing(Review(output_directory, cores=cores, show_progress=True)) as review,
    ):
        server = PageServer(review, listener)
        print(*review.notices, f"Review: {server.url}", "Press Ctrl-C to stop.", sep="\n", flush=True)
        if open_browser:
            print("If the page does not open, paste that address into your browser.", flush=True)
        try:
            with open_in_browser(server.url) if open_browser else nullcontext():
                server.run_until_stopped()
        except KeyboardInterrupt:
            print()
        if review.has_unsaved_changes:
            print(
                "Your corrections are kept, but the outputs do not show them yet.",
                "To bring them up to date, press Finish in a review, or run `coseg run` or `coseg dataset`.",
                sep="\n",
            )
