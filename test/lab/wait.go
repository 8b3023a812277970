package lab

import (
	"cmp"
	"os"
	"time"
)

// Patience bounds a wait for something that should happen. It is far above what
// a sound run needs, so that a busy machine fails no test.
var Patience = cmp.Or(patienceFromEnvironment(), 30*time.Second)

// Brief is how long to wait before taking silence for a drop, and for each of
// the attempts that Eventually repeats.
const Brief = 500 * time.Millisecond

func patienceFromEnvironment() time.Duration {
	patience, _ := time.ParseDuration(os.Getenv("SLUICE_LAB_PATIENCE"))
	return patience
}

// Eventually calls check until it returns nil, and fails t with its last error
// once Patience has run out. What completes the sentence "waited for".
func Eventually(t TB, what string, check func() error) {
	t.Helper()
	Within(t, Patience, what, check)
}

// Within is Eventually with a bound of its own.
func Within(t TB, bound time.Duration, what string, check func() error) {
	t.Helper()
	deadline := time.Now().Add(bound)
	for pause := 2 * time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("waited %v for %s: %v", bound, what, err)
		}
		time.Sleep(pause)
	}
}
