"""Calls a function, and returns what it has logged."""

from abreast.notices import collected


def with_notices(function, *args, **options):
    with collected() as notices:
        return function(*args, **options), notices


def notices_of(function, *args, **options):
    return with_notices(function, *args, **options)[1]
