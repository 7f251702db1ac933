"""Weight formats: their descriptions, their packed layouts, and `Weight`."""

from treadle.motifs.formats import codebooks, k_quants, legacy
from treadle.motifs.formats.description import DENSE, FORMATS, Dense, Field, Format, Quantised, bits, find_format, half
from treadle.motifs.formats.weight import Weight, quantize
