"""Choosing kernels for a shape."""

from treadle.routing.route import Rejection, Route
from treadle.routing.table import TABLES, Choice, Edge, Offer, Refusal, RouteTable
