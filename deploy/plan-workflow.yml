# Shows what a pull request would do to the jobs, and fails if a spec is wrong.
# Copy it into .github/workflows/ of the repository of specs.
name: Plan the models
on: pull_request
permissions:
  contents: read
jobs:
  plan:
    # A runner that has `enginery` on its PATH.
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
        with:
          # The pull request's merge commit, and the commit that it is merged onto.
          fetch-depth: 2
      - name: Compare with the base branch
        shell: bash
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        # With staging and production in one repository, repeat this with --select env=NAME for each.
        run: enginery plan jobs --against HEAD^1 --format markdown | tee -a "$GITHUB_STEP_SUMMARY"
