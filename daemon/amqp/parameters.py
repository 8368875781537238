"""Builds connection parameters from the settings, and formats connection errors."""

import logging
import ssl

import pika

from phonoprint.daemon.settings import Settings
from phonoprint.errors import BadInput

_BLOCKED_TIMEOUT_SECONDS = 300
_CONNECT_TIMEOUT_SECONDS = 5
_BROKER_MAX_BODY_BYTES = 512 << 20


def build_parameters(settings: Settings, purpose: str) -> list[pika.URLParameters]:
    """Return the parameters of each broker URL. `purpose` is part of the connection's name.

    Raises `BadInput`, which never quotes a URL, because a URL may contain a password.
    """
    if not settings.broker:
        raise BadInput("no broker URL is set")
    return [_parse_url(url, settings, purpose) for url in settings.broker]


def _parse_url(url: str, settings: Settings, purpose: str) -> pika.URLParameters:
    try:
        if not url.lower().startswith(("amqp://", "amqps://")):
            raise ValueError
        parameters = pika.URLParameters(url)
    except ValueError, TypeError, IndexError, SyntaxError:
        raise BadInput(
            "a broker URL must have the form amqp://user:password@host:5672/vhost, "
            "with special characters percent-encoded"
        ) from None
    if parameters.ssl_options:
        try:
            context = ssl.create_default_context(cafile=settings.tls_ca_file)
            if settings.tls_cert_file:
                context.load_cert_chain(settings.tls_cert_file, settings.tls_key_file)
        except OSError as error:
            raise BadInput(f"cannot load the TLS files: {error}") from None
        parameters.ssl_options = pika.SSLOptions(context, parameters.host)
    if parameters.heartbeat is None:
        parameters.heartbeat = settings.heartbeat_seconds
    parameters.blocked_connection_timeout = _BLOCKED_TIMEOUT_SECONDS
    parameters.socket_timeout = _CONNECT_TIMEOUT_SECONDS
    parameters.stack_timeout = 2 * _CONNECT_TIMEOUT_SECONDS
    # pika closes the connection on a larger body, and would do so again on each redelivery.
    parameters.max_inbound_message_body_size = _BROKER_MAX_BODY_BYTES
    parameters.client_properties = {"connection_name": f"{settings.namespace} {purpose}"}
    return parameters


def format_address(parameters: pika.connection.Parameters) -> str:
    """Return `host:port`, without credentials."""
    return f"{parameters.host}:{parameters.port}"


def format_close_reason(error: BaseException | None) -> str:
    """Return why a connection or channel closed, unwrapping pika's nested exceptions."""
    while error is not None:
        if reply_text := getattr(error, "reply_text", None):
            return str(reply_text)
        wrapped = [
            *getattr(error, "exceptions", ()),
            getattr(error, "exception", None),
            *error.args,
        ]
        inner_error = next((item for item in wrapped if isinstance(item, BaseException)), None)
        if inner_error is None:
            return str(error) or type(error).__name__
        error = inner_error
    return "unknown cause"


def silence_pika_logging() -> None:
    """Disable pika's log output, which includes message bodies."""
    logging.getLogger("pika").setLevel(logging.CRITICAL)
