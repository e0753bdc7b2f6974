"""Starting `cdnet view` as a command, and asking it for pages without a browser."""

import html
import re
import subprocess
from contextlib import contextmanager
from urllib.parse import urljoin

import requests


@contextmanager
def serving(*command, **options):
    """Yields the address of the run's page."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def get(address):
    with requests.Session() as session:
        session.trust_env = False  # A proxy must not be asked for loopback.
        response = session.get(address, timeout=300)
    assert response.ok, f"{address}: {response.text}"
    return response


def get_with_parts(address):
    """Gets a page with its pictures, scripts and styles, and returns the addresses of those."""
    links = re.findall(r'(?:\bsrc|<link [^>]*href)="(?!data:)([^"]+)"', get(address).text)
    return [get(urljoin(address, html.unescape(link))).url for link in links]
