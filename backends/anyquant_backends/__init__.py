"""The bundled backends. The core finds them through entry points, like any plugin."""
