// Package admin is the control socket: HTTP on a unix socket in the state directory,
// through which the tools ask the daemon. Only root can use it.
package admin

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/net/netutil"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/httpd"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/rootsock"
)

const (
	socketFile     = "admin.sock"
	statusRoute    = "/v1/status"
	endpointsRoute = "/v1/endpoints"
	lostRoute      = "/v1/lost-flows"
	nameRoute      = "/v1/name"
	ownersRoute    = "/v1/owners"
	podRoute       = "/v1/pod-addresses"
	// removalRoute is the only one that changes anything.
	removalRoute = "/v1/remove-kube-proxy-rules"

	maxClients = 16
	// maxBodyBytes allows for a question about both ends of 250,000 flows.
	maxBodyBytes = 64 << 20
)

// Server answers the tools.
type Server struct {
	listener rootsock.Listener
	http     *http.Server
}

// Listen returns the control socket. Call it once the daemon owns the node. It reuses the listener inherited from the
// previous daemon, if there is one, since tools may be waiting in that listener's accept queue.
func Listen(stateDir string, inherited net.Listener) (rootsock.Listener, error) {
	path := filepath.Join(stateDir, socketFile)
	if listener, ok := inherited.(*net.UnixListener); ok {
		if _, err := os.Stat(path); err == nil {
			return rootsock.Listener{UnixListener: listener}, nil
		}
		_ = listener.Close() // no one can reach it without its file
	}
	return rootsock.Listen("unix", path)
}

// Sources are where the answers come from. They are called from many goroutines.
type Sources struct {
	Status      func() Status
	Lost        func() []LostFlow
	Catalog     *Catalog
	ExplainName func(ctx context.Context, client netip.Addr, name string, qtype uint16) (contract.NameExplanation, error)
	// RemoveKubeProxyRules returns the names of what it has removed.
	RemoveKubeProxyRules func(context.Context) ([]string, error)
}

// Serve starts to answer.
func Serve(listener rootsock.Listener, sources Sources, log *slog.Logger) *Server {
	routes := http.NewServeMux()
	routes.HandleFunc("GET "+statusRoute, func(w http.ResponseWriter, _ *http.Request) {
		reply(w, sources.Status())
	})
	routes.HandleFunc("GET "+endpointsRoute, func(w http.ResponseWriter, r *http.Request) {
		reply(w, sources.Catalog.endpoints(r.URL.Query().Get("service")))
	})
	routes.HandleFunc("GET "+lostRoute, func(w http.ResponseWriter, _ *http.Request) {
		reply(w, sources.Lost())
	})
	routes.HandleFunc("GET "+nameRoute, sources.serveName)
	routes.HandleFunc("GET "+podRoute, func(w http.ResponseWriter, r *http.Request) {
		reply(w, sources.Catalog.podAddresses(r.FormValue("name")))
	})
	routes.HandleFunc("POST "+ownersRoute, func(w http.ResponseWriter, r *http.Request) {
		var subjects []Subject
		err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxBodyBytes)).Decode(&subjects)
		replyUnless(err, w, sources.Catalog.Owners(subjects))
	})
	routes.HandleFunc("POST "+removalRoute, func(w http.ResponseWriter, r *http.Request) {
		removed, err := sources.RemoveKubeProxyRules(r.Context())
		replyUnless(err, w, removed)
	})
	server := httpd.NewServer(routes, log)
	go func() {
		if err := server.Serve(netutil.LimitListener(listener, maxClients)); !errors.Is(err, http.ErrServerClosed) {
			log.Error("the control socket has stopped", "error", err)
		}
	}()
	return &Server{listener: listener, http: server}
}

func (s Sources) serveName(w http.ResponseWriter, r *http.Request) {
	// Without an address, the client is no known pod.
	client, _ := netip.ParseAddr(r.FormValue("client"))
	qtype, err := strconv.ParseUint(r.FormValue("type"), 10, 16)
	var found contract.NameExplanation
	if err == nil {
		found, err = s.ExplainName(r.Context(), client, r.FormValue("name"), uint16(qtype))
	}
	replyUnless(err, w, found)
}

func replyUnless[T answer](err error, w http.ResponseWriter, body T) {
	if err != nil {
		http.Error(w, err.Error(), http.StatusUnprocessableEntity)
		return
	}
	reply(w, body)
}

type answer interface {
	Status | []Endpoint | []LostFlow | contract.NameExplanation | []report.Owner | []netip.Addr | []string
}

func reply[T answer](w http.ResponseWriter, body T) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(body) // a tool that has gone needs no answer
}

// Export returns a copy of the listening socket. The server goes on answering.
func (s *Server) Export() (net.Listener, error) { return httpd.Duplicate(s.listener) }

// Close stops answering. It leaves the socket's file, which may be a successor's.
func (s *Server) Close() error { return s.http.Close() }

// Remove deletes the socket's file.
func Remove(stateDir string) error {
	if err := os.Remove(filepath.Join(stateDir, socketFile)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
