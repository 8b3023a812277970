package report

import "slices"

// Diagnosis is the report of `sluice doctor`.
type Diagnosis struct {
	Checks []Check `json:"checks"`
}

// Check is one finding.
type Check struct {
	Name string `json:"name"`
	// Result is ok, warning or failed.
	Result string `json:"result"`
	Detail string `json:"detail"`
	Fix    string `json:"fix,omitempty"`
}

// The results of a Check.
const (
	Passed  = "ok"
	Warning = "warning"
	Failed  = "failed"
)

// OK implements Report.
func (d *Diagnosis) OK() bool {
	return !slices.ContainsFunc(d.Checks, func(c Check) bool { return c.Result == Failed })
}

// WriteText implements Report.
func (d *Diagnosis) WriteText(t *Table) {
	for _, check := range d.Checks {
		t.Row(check.Result, check.Name, check.Detail)
		if check.Fix != "" {
			t.Row("", "", "fix: "+check.Fix)
		}
	}
}
