"""Builds C programs against an installed taper, as a user would."""

import os
import shutil
import subprocess

from helpers import ROOT

DEMO = ROOT / "examples" / "fashion" / "model.pt2"
STRICT = ("-Wall", "-Wextra", "-Wpedantic", "-Werror")

CMAKE_PROJECT = """
cmake_minimum_required(VERSION 3.16)
project(user C)
find_package(taper 0.1 REQUIRED)
add_executable(shared program.c)
target_link_libraries(shared PRIVATE taper::taper)
add_executable(static program.c)
target_link_libraries(static PRIVATE taper::static)
"""


def run(*command, status=0, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", **options
    )
    assert result.returncode == status, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stderr if status else result.stdout


class Installation:
    def __init__(self, prefix):
        self.prefix = prefix
        (self.libraries,) = (path.parent for path in prefix.rglob("libtaper.a"))

    def link(self, source, program, *, static=False, compiler=("cc", "-std=c11")):
        env = os.environ | {"PKG_CONFIG_PATH": str(self.libraries / "pkgconfig")}
        flags = run("pkg-config", "--cflags", "--libs", "taper", *["--static"] * static, env=env)
        flags = flags.replace("-ltaper", "-l:libtaper.a") if static else flags
        search = [] if static else [f"-Wl,-rpath,{self.libraries}"]
        run(*compiler, *STRICT, source, "-o", program, *flags.split(), *search)
        return program

    def build_with_cmake(self, source, folder):
        """The program, linked with the shared library and with the static one."""
        shutil.copy(source, folder / "program.c")
        (folder / "CMakeLists.txt").write_text(CMAKE_PROJECT)
        run("cmake", "-S", folder, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={self.prefix}")
        run("cmake", "--build", folder / "build")
        return folder / "build" / "shared", folder / "build" / "static"
