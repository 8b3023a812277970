package source

import (
	"log/slog"
	"net/http"
	"net/http/httptest"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/kube"
)

func TestAWatchThatGetsNoAnswerIsAFault(t *testing.T) {
	for name, c := range map[string]struct {
		serve http.HandlerFunc
		stale bool
	}{
		"an answer": {func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Content-Type", "application/json") }, false},
		"none":      {func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }, true},
	} {
		server := httptest.NewServer(c.serve)
		t.Cleanup(server.Close)
		client, err := kube.NewClient(&rest.Config{Host: server.URL})
		if err != nil {
			t.Fatal(err)
		}
		inbox := NewInbox(func() {})
		r := requester{client: client.Core, resource: Services, progress: newProgress(inbox, slog.New(slog.DiscardHandler))}
		r.progress.listed(Services, func(*Changes) {})
		events, err := r.watch(t.Context(), metav1.ListOptions{})
		if err != nil {
			t.Fatal(err)
		}
		events.Stop()
		if got := inbox.Take().Condition; got.MayMissChanges() != c.stale {
			t.Errorf("%s: the condition is %+v", name, got)
		}
	}
}
