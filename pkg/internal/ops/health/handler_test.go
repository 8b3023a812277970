package health

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
)

type lastCodes struct{ healthz, livez int }

func (c *lastCodes) Healthz(code int) { c.healthz = code }
func (c *lastCodes) Livez(code int)   { c.livez = code }

func get(t *testing.T, handler http.Handler, path string) *httptest.ResponseRecorder {
	response := httptest.NewRecorder()
	handler.ServeHTTP(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, path, nil))
	return response
}

func TestAChangeThatWaitsForTwoSyncPeriodsFailsTheProbes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tracker, counted := NewTracker(30*time.Second), new(lastCodes)
		handler := Handler(tracker, counted, nil)
		expect := func(when string, want lastCodes) {
			t.Helper()
			if got := (lastCodes{get(t, handler, "/healthz").Code, get(t, handler, "/livez").Code}); got != want ||
				*counted != want {
				t.Errorf("%s the codes are %v, counted as %v; want %v", when, got, *counted, want)
			}
		}
		tracker.NodeEligible(true)
		time.Sleep(time.Hour)
		expect("with nothing to do", lastCodes{200, 200})

		tracker.Queued(model.IPv6)
		time.Sleep(59 * time.Second)
		expect("after 59 s", lastCodes{200, 200})
		tracker.Queued(model.IPv6)
		tracker.Synced(model.IPv4)
		time.Sleep(time.Second)
		expect("after 60 s", lastCodes{503, 503})

		tracker.Synced(model.IPv6)
		expect("after the sync", lastCodes{200, 200})
		tracker.NodeEligible(false)
		expect("on a node that is leaving", lastCodes{503, 200})
	})
}

func TestReadyzSaysWhatIsMissing(t *testing.T) {
	missing := errors.New("no list of Services yet")
	handler := Handler(NewTracker(time.Second), new(lastCodes), func() error { return missing })
	if response := get(t, handler, "/readyz"); response.Code != http.StatusServiceUnavailable ||
		response.Body.String() != "no list of Services yet\n" {
		t.Errorf("it answered %d %q", response.Code, response.Body)
	}
	missing = nil
	if response := get(t, handler, "/readyz"); response.Code != http.StatusOK || response.Body.String() != "ok" {
		t.Errorf("it answered %d %q", response.Code, response.Body)
	}
}
