"""What kind of failure each refusal is, for servers and poolers that the tests can't run."""

import pytest

from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.drivers import Postgres

PREFIX = 'connection failed: connection to server at "127.0.0.1", port 5432 failed: '


class Coded(Exception):
    sqlstate = "08P01"


@pytest.mark.parametrize(
    ("message", "failure"),
    [
        ("client connections exceeded (max_db_client_connections)", Failure.FULL),
        ("Max client connections reached", Failure.FULL),
        ("MaxClientsInSessionMode: max clients reached", Failure.FULL),
        ("Failed to acquire permit to connect to the database.", Failure.FULL),
        ("server login has been failing, try again later (server_login_retry)", Failure.DOWN),
        ("server login has been failing, cached error: authentication failed", Failure.LOGIN),
        ("SASL authentication failed", Failure.LOGIN),
        ("in a language that nobody has listed", Failure.LOGIN),
    ],
)
def test_a_message_means_the_same_with_a_sqlstate_or_without(message, failure):
    errors = (
        Exception(f"{PREFIX}FATAL:  {message}"),
        Exception(f"FATAL:  {message}"),
        Coded(message),
    )

    assert [Postgres().classify(error) for error in errors] == [failure] * 3


@pytest.mark.parametrize(
    ("said", "failure"),
    [
        (["Connection refused\n\tIs the server running?"], Failure.DOWN),
        (["FATAL:  the database system is starting up\nDETAIL:  Not yet."], Failure.STARTING),
        (["Connection refused", "FATAL:  sorry, too many clients already"], Failure.FULL),
        (["FATAL:  the database system is shutting down", "FATAL:  unbekannt"], Failure.LOGIN),
    ],
)
def test_of_several_lines_and_hosts_the_gravest_counts(said, failure):
    assert Postgres().classify(Exception("\n".join(PREFIX + line for line in said))) is failure
