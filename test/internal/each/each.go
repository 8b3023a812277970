// Package each repeats a scenario under the settings that it must hold for.
package each

import "testing"

// Lanes names both lanes.
var Lanes = []string{"relay", "direct"}

// Lane runs the test on both lanes, in parallel. flag makes that lane the daemon's default.
func Lane(t *testing.T, test func(t *testing.T, lane, flag string)) {
	t.Helper()
	t.Parallel()
	for _, lane := range Lanes {
		t.Run(lane, func(t *testing.T) {
			t.Parallel()
			test(t, lane, "--default-lane="+lane)
		})
	}
}
