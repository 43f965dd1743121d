"""Moved."""

from numbasoftmax.lab.devices import Device as Device
