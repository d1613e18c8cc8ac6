"""macOS `say`, as its manual describes it: -v '?' lists voices, -f reads text, -o and --data-format write audio."""

import json
import math
import os
import struct
import sys
import wave
import zlib

CATALOG = """Albert              en_US    # Hello! My name is Albert.
Mauvaises nouvelles en_US    # Hello! My name is Bad News.
Daniel              en_GB    # Hello! My name is Daniel.
Eddy (English (UK)) en_GB    # Hello! My name is Eddy.
Flo (English (US))  en_US    # Hello! My name is Flo.
Karen               en_AU    # Hello! My name is Karen.
Milena              ru_RU    # Hello.
Moira               en_IE    # Hello! My name is Moira.
Rishi               en_IN    # Hello! My name is Rishi.
Samantha            en_US    # Hello! My name is Samantha.
Samantha (Enhanced) en_US    # Hello! My name is Samantha.
Tessa               en_ZA    # Hello! My name is Tessa."""

arguments = " ".join(sys.argv[1:]).replace("--data-format=", "--data-format ").split(" -")
options = dict(argument.lstrip("-").split(" ", 1) for argument in arguments)
if options["v"] == "?":
    print(CATALOG)
else:
    with open(options["f"], encoding="utf-8") as file:
        options["text"] = file.read()
    if "SAY_LOG" in os.environ:
        with open(os.environ["SAY_LOG"], "w") as file:
            json.dump(options, file)
    period = 5 + zlib.crc32((options["v"] + options["text"]).encode()) % 997 / 100
    with wave.open(options["o"], "wb") as output:
        output.setparams((1, 2, int(options["data-format"].split("@")[1]), 0, "NONE", ""))
        output.writeframes(struct.pack("<8000h", *(int(9000 * math.sin(index / period)) for index in range(8000))))
