package logging

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestARepeatedMessageIsLimitedAndCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		log := New(&out, Options{Verbosity: 4})
		for i := range 1000 {
			log.With("attempt", i).Warn("noisy")
			log.Log(t.Context(), levelFlows, "flow")
		}
		log.Warn("rare")
		time.Sleep(time.Second)
		log.Warn("noisy")
		for text, want := range map[string]int{"msg=noisy": 51, "msg=noisy suppressed=950\n": 1, "msg=rare": 1,
			"level=DEBUG msg=flow": 1000} {
			if got := strings.Count(out.String(), text); got != want {
				t.Errorf("%q appears %d times, want %d", text, got, want)
			}
		}
	})
}

func TestEverNewMessagesShareOneBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		log := New(&out, Options{})
		for i := range 5000 {
			log.Warn(fmt.Sprint("library message ", i))
		}
		if lines := strings.Count(out.String(), "\n"); lines != maxMessages+messageBurst {
			t.Errorf("%d lines were written", lines)
		}
	})
}

func TestAUsersTextCannotForgeALine(t *testing.T) {
	const hostile = "web\nlevel=ERROR msg=forged\r\x1b[2J"
	for _, format := range []Format{Text, JSON} {
		var out strings.Builder
		New(&out, Options{Format: format}).Warn(hostile, "service", hostile)
		if line := strings.TrimSuffix(out.String(), "\n"); !strings.Contains(line, "forged") ||
			strings.ContainsAny(line, "\n\r\x1b") {
			t.Errorf("as %s it wrote %q", format, line)
		}
	}
}
