# For .github/workflows/. Set the variables SERVER_URL and LOADGEN_SOURCE (git+https://…, for pip).
name: Nightly soak
on:
  schedule:
    - cron: "17 22 * * *"
  workflow_dispatch:
permissions: {}
concurrency: soak
jobs:
  soak:
    runs-on: self-hosted # a runner near the server
    timeout-minutes: 540
    steps:
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install "$LOADGEN_SOURCE" && rm -rf soak
        env:
          LOADGEN_SOURCE: ${{ vars.LOADGEN_SOURCE }}
      - run: loadgen soak "$SERVER_URL" -c 64 --duration 8h --out soak --junit soak/junit.xml
        env:
          SERVER_URL: ${{ vars.SERVER_URL }}
          LOADGEN_API_KEY: ${{ secrets.LOADGEN_API_KEY }}
      - if: always()
        run: loadgen report soak --format markdown >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v5
        with:
          name: soak
          path: soak
