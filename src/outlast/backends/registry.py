from outlast.backends.base import Backend, Site


def backend_for(site: Site) -> Backend:
    from outlast.backends.local import LocalBackend

    return {"local": LocalBackend}[site.spec.backend](site)
