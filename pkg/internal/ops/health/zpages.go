package health

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/version"
)

// Kubernetes' components describe themselves on /statusz and /flagz: in text for people, or as
// JSON for a client that asks for the kind by name.

type pageHead struct {
	metav1.TypeMeta
	Metadata struct {
		Name string `json:"name"`
	} `json:"metadata"`
}

type statusPage struct {
	pageHead
	StartTime     metav1.Time `json:"startTime"`
	UptimeSeconds int64       `json:"uptimeSeconds"`
	GoVersion     string      `json:"goVersion"`
	BinaryVersion string      `json:"binaryVersion"`
	Paths         []string    `json:"paths"`
}

type flagsPage struct {
	pageHead
	Flags map[string]string `json:"flags"`
}

// headOf names the version of the kind that the request asks for.
func headOf(r *http.Request, kind string) (head pageHead) {
	head.Kind, head.APIVersion, head.Metadata.Name = kind, "config.k8s.io/v1beta1", "sluice"
	if strings.Contains(r.Header.Get("Accept"), "v=v1alpha1") {
		head.APIVersion = "config.k8s.io/v1alpha1"
	}
	return head
}

func writePage[P statusPage | flagsPage](w http.ResponseWriter, r *http.Request, page P, text string) {
	if !strings.HasPrefix(r.Header.Get("Accept"), "application/json") {
		WriteText(w, text)
		return
	}
	setContentType(w, "application/json")
	_ = json.NewEncoder(w).Encode(page) // The client has gone.
}

// Statusz says what runs, since when, and which paths its server has.
func Statusz(started time.Time, paths []string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		build, up := version.Get(), time.Since(started).Truncate(time.Second)
		page := statusPage{
			headOf(r, "Statusz"), metav1.NewTime(started), int64(up.Seconds()), build.Go, build.Version, paths,
		}
		writePage(w, r, page,
			fmt.Sprintf("sluice statusz\n\nStarted: %s\nUp: %s\nGo version: %s\nBinary version: %s\nPaths: %s\n",
				started.Format(time.UnixDate), up, build.Go, build.Version, strings.Join(paths, " ")))
	})
}

// Flagz lists every flag with its value.
func Flagz(flags map[string]string) http.Handler {
	var text strings.Builder
	text.WriteString("sluice flagz\n\n")
	for _, name := range slices.Sorted(maps.Keys(flags)) {
		fmt.Fprintf(&text, "%s=%s\n", name, flags[name])
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		writePage(w, r, flagsPage{headOf(r, "Flagz"), flags}, text.String())
	})
}
