package health

import (
	"encoding/json"
	"fmt"
	"net/http"
)

// Counter counts the answers to probes by status code.
type Counter interface {
	Healthz(code int)
	Livez(code int)
}

// Handler serves /healthz, /livez and /readyz. ready says why the node is not
// served yet, or returns nil.
func Handler(tracker *Tracker, counter Counter, ready func() error) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("/healthz", func(w http.ResponseWriter, _ *http.Request) {
		report := tracker.Report()
		code := statusCode(report.Healthy && *report.NodeEligible)
		counter.Healthz(code)
		writeReport(w, code, report)
	})
	mux.HandleFunc("/livez", func(w http.ResponseWriter, _ *http.Request) {
		report := tracker.Report()
		report.NodeEligible = nil
		code := statusCode(report.Healthy)
		counter.Livez(code)
		writeReport(w, code, report)
	})
	mux.Handle("/readyz", Check(ready))
	return mux
}

// Check answers "ok", or 503 with the text of check's error.
func Check(check func() error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if err := check(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		WriteText(w, "ok")
	})
}

// WriteText answers with exactly text.
func WriteText(w http.ResponseWriter, text string) {
	setContentType(w, "text/plain; charset=utf-8")
	_, _ = fmt.Fprint(w, text)
}

func writeReport(w http.ResponseWriter, code int, report Report) {
	if code == http.StatusOK {
		// Older clients treat a stale lastUpdated as a fault, even if there has been no change to sync since.
		report.LastUpdated = report.CurrentTime
	}
	body, err := json.Marshal(report)
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	setContentType(w, "application/json")
	w.WriteHeader(code)
	_, _ = w.Write(body)
}

func setContentType(w http.ResponseWriter, contentType string) {
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("X-Content-Type-Options", "nosniff")
}

func statusCode(ok bool) int {
	if ok {
		return http.StatusOK
	}
	return http.StatusServiceUnavailable
}
