services:
  dasgd-north:
    image: dasgd-node:cpu
    command:
    - dasgd
    - node
    - topology.yaml
    - --id=north
    - --out=../runs
    - --health=127.0.0.1:9470
    working_dir: /srv/dasgd/north/task
    environment:
      HOME: /srv/dasgd/north/runs
      USER: dasgd
      XDG_STATE_HOME: /srv/dasgd/north/state
    user: ${DASGD_UID:-1000}:${DASGD_GID:-1000}
    network_mode: host
    volumes:
    - type: bind
      source: ./task
      target: /srv/dasgd/north/task
      read_only: true
    - type: bind
      source: ./certs
      target: /srv/dasgd/north/certs
      read_only: true
    - type: bind
      source: ./runs
      target: /srv/dasgd/north/runs
      read_only: false
    - type: bind
      source: ./state
      target: /srv/dasgd/north/state
      read_only: false
    - type: bind
      source: /data/north.csv
      target: /data/north.csv
      read_only: true
    healthcheck:
      test:
      - CMD
      - python
      - -c
      - import http.client as h; c = h.HTTPConnection('127.0.0.1:9470'); c.request('GET', '/healthz');
        raise SystemExit(c.getresponse().status != 200)
      interval: 30s
      timeout: 10s
      start_period: 60s
    restart: on-failure:20
    stop_grace_period: 60s
    init: true
    read_only: true
    tmpfs:
    - /tmp
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
