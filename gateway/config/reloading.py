"""Reading the config file and the key files again, so that a mistake in one holds up no other."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gateway.config import values
from gateway.config.file import Config, load_config
from gateway.config.settings import PREFIX, SettingError, Settings, read_secret, secret_path

# The secret settings whose files are followed, by their variables.
_FOLLOWED = {PREFIX + name.upper(): name for name in ("upstream_api_key", "admin_token")}

Stamp = tuple[int, ...]


class Reloader:
    """It reads files, so `reload` belongs in a thread."""

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        flagged: Mapping[str, str],
        config: Config,
    ) -> None:
        """`flagged` has the flags, under the names of their variables."""
        self._settings, self._environ = settings, dict(environ)
        for variable in _FOLLOWED:
            names = (variable, f"{variable}_FILE")
            if any(flagged.get(name) for name in names):
                self._environ |= {name: flagged.get(name, "") for name in names}
        # The last good content of each key file, by its variable.
        self._keys: dict[str, str] = {}
        # The words of a rejection, which names the variable whose key file is not there yet.
        self._wanted: set[str] = set()
        for name in self._key_files(config):
            self._read_key(name)

    def stamps(self, config: Config) -> dict[str, Stamp]:
        """Something that changes with each file that this config or the certificate comes from."""
        variables = (*self._key_files(config), *self._wanted)
        paths = [secret_path(self._environ, name) for name in variables]
        own = (self._settings.config, self._settings.tls_cert_file, self._settings.tls_key_file)
        return {path: _stamp(path) for path in (*own, *paths) if path}

    def reload(self, current: Config) -> tuple[Config, list[str]]:
        """The config to use from now on, and a line for each thing that was kept as it was."""
        problems = [self._read_key(name) for name in self._key_files(current)]
        # A key that has left the config and comes back is read from its file.
        keys = {name: self._keys[name] for name in self._key_files(current) if name in self._keys}
        environ = self._environ | keys | {f"{name}_FILE": "" for name in keys}
        renewed: dict[str, Any] = {_FOLLOWED[name]: keys[name] for name in _FOLLOWED.keys() & keys}
        settings = replace(self._settings, **renewed)
        config, self._wanted = current, set()
        for text in (None, current.text):
            try:
                config = _keeping_keys(current, load_config(settings, environ, text))
                break
            except SettingError as error:
                problems.append(str(error))
                self._wanted |= set(re.findall(r"\w+", str(error).replace("_FILE", "")))
        for name in set(self._key_files(config)) - set(keys):
            self._read_key(name)
        return config, list(dict.fromkeys(filter(None, problems)))

    def _key_files(self, config: Config) -> list[str]:
        paths = {name: secret_path(self._environ, name) for name in (*_FOLLOWED, *config.variables)}
        return [name for name, path in paths.items() if path and not _is_special(path)]

    def _read_key(self, variable: str) -> str:
        """What is wrong with its file, if anything."""
        try:
            self._keys[variable] = values.KEY.parse(read_secret(self._environ, variable))
        except SettingError as error:
            return str(error)
        except ValueError:
            return f"{variable}_FILE must hold {values.KEY.allowed}"
        return ""


def _keeping_keys(current: Config, new: Config) -> Config:
    if current.has_keys and not new.has_keys:
        raise SettingError("it has no tenant keys left: restart to open the gateway to all")
    return new


def _is_special(path: str) -> bool:
    """A pipe can be read only once, and opening it again may block."""
    return os.path.exists(path) and not os.path.isfile(path)


def _stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
