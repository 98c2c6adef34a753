name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tox:
    name: ${{ matrix.env }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        include:
          - { env: lint, python: "3.14" }
          - { env: types, python: "3.14" }
          - { env: package, python: "3.14" }
          - { env: py310-lowest, python: "3.10" }
          - { env: lowest_drivers, python: "3.10" }
          - { env: py312-between, python: "3.12" }
          - { env: py310, python: "3.10" }
          - { env: py313, python: "3.13" }
          - { env: py314, python: "3.14" }
    env:
      SMARTPOOL_FAIL_ON_SKIP: "1"
      SMARTPOOL_TEST_DEPS: mysqlclient
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install PgBouncer and MariaDB (Postgres runs in a container)
        if: startsWith(matrix.env, 'py') || matrix.env == 'lowest_drivers'
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends pgbouncer mariadb-server libmariadb-dev
      - run: pip install tox
      - run: tox run -e ${{ matrix.env }} --skip-missing-interpreters false
