"""The ways in which the benchmark's planners take in the SD route: as tokens, as one token, or in words."""

from planners.encoders.networks import RouteAttention, SegmentEncoder, SingleTokenEncoder
from planners.encoders.sentence import navigation_sentence

__all__ = ["RouteAttention", "SegmentEncoder", "SingleTokenEncoder", "navigation_sentence"]
